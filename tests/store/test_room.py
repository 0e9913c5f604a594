from turnstream.store.room import Room


async def test_a_session_that_one_listing_misses_still_takes_up_room():
    archived = []

    async def archive(session_id):
        archived.append(session_id)
        return True

    def count(*session_ids):
        room.begin_count()
        room.counted(list(session_ids))

    room = Room(2, archive)
    count("a", "b")
    count("b")
    await room.admit("c")
    assert archived == ["a"]

    count("c")
    count("c")
    await room.admit("d")
    assert archived == ["a"]

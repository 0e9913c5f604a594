from turnstream.store.lifecycle.live_limit import LiveStreamLimit


async def test_a_session_whose_stream_is_still_being_made_takes_up_room_for_one_listing():
    archived = []

    async def archive(session_id):
        archived.append(session_id)
        return True

    def count(*session_ids):
        room.begin_count()
        room.counted(list(session_ids))

    room = LiveStreamLimit(2, archive)
    count("a")
    await room.admit("b")
    count("a")
    await room.admit("c")
    assert archived == ["a"]

    count("c")
    count("c")
    await room.admit("d")
    assert archived == ["a"]

import pytest

from turnstream import Agent, ConfigError
from turnstream.agents.definition.config_file import load_config
from turnstream.agents.files import skills
from turnstream.agents.files.skills import Skills
from turnstream.testing import Call

SKILL = "---\nname: close\ndescription: Close the month.\n---\nFirst read notes/steps.md.\n"


def put(root, text=SKILL, name="close", encoding="utf-8"):
    (root / name / "notes").mkdir(parents=True)
    (root / name / "SKILL.md").write_bytes(text.encode(encoding))
    (root / name / "notes" / "steps.md").write_text("Count the cash.")
    return root / name


async def test_only_names_and_descriptions_are_sent_and_the_rest_is_read(office, tmp_path):
    put(tmp_path)
    session = await office.open(skills=[str(tmp_path)])

    manifest, found, changed = await office.results(
        session,
        Call("read_file", path="/skills/close/SKILL.md"),
        Call("search_files", text="cash", path="/skills"),
        Call("delete_file", path="/skills/close/SKILL.md"),
    )

    assert office.model.requests[0].system.endswith("- close (/skills/close/SKILL.md): Close the month.")
    assert manifest.text == SKILL
    assert found.text == "/skills/close/notes/steps.md line 1, at offset 0: Count the cash."
    assert "read-only" in changed.text


@pytest.mark.parametrize(
    ("text", "encoding", "description"),
    [
        (SKILL.replace("\n", "\r\n"), "utf-8-sig", "Close the month."),
        (SKILL, "utf-16", "Close the month."),
        (SKILL.replace("Close the", "Use when: closing\n  the"), "utf-8", "Use when: closing the month."),
        (SKILL.replace("Close the", ">\n  Close\n  the"), "utf-8", "Close the month."),
        ("---\ndescription: 'No: 1'\nmetadata:\n  version: 1.0\n---", "utf-8", "No: 1"),
    ],
)
async def test_a_skill_is_read_as_people_save_it(tmp_path, text, encoding, description):
    listed = await Skills([put(tmp_path, text, encoding=encoding)]).instructions()

    assert listed.endswith(f"- close (/skills/close/SKILL.md): {description}")


async def test_no_link_leads_out_and_hidden_files_stay_hidden(tmp_path):
    home, outside = put(tmp_path / "skills"), put(tmp_path / "private", name="other")
    (home / "file").symlink_to(outside / "SKILL.md")
    (home / "folder").symlink_to(outside)
    (home / "loop").symlink_to(home / "loop")
    (home / "inner").symlink_to(home / "notes" / "steps.md")
    (home / ".env").write_text("private")
    (tmp_path / "skills" / "other").symlink_to(outside)
    folder = Skills([tmp_path / "skills"])

    assert [file.path for file in await folder.list("/")] == [
        "/close/SKILL.md",
        "/close/inner",
        "/close/notes/steps.md",
    ]
    for path in ("/close/file", "/close/folder/SKILL.md", "/close/loop", "/close/.env", "/other/SKILL.md", "/close"):
        assert await folder.find(path) is None


async def test_a_new_skill_is_noticed_and_a_broken_one_stops_only_a_start(tmp_path, monkeypatch):
    monkeypatch.setattr(skills, "RESCAN_S", -1)
    folder = Skills([tmp_path])
    put(tmp_path)
    put(tmp_path, "No front matter.", "broken")

    assert (await folder.instructions()).count("SKILL.md") == 1
    with pytest.raises(ConfigError, match=r"broken/SKILL\.md: It must begin with"):
        Skills([tmp_path])
    with pytest.raises(ConfigError, match="does not exist"):
        Skills([tmp_path / "missing"])


def test_skills_bring_a_workspace_and_lie_beside_the_configuration(tmp_path):
    (tmp_path / "turnstream.toml").write_text('[agents.default]\nskills = ["skills"]\n')

    agent = load_config(tmp_path / "turnstream.toml").agents["default"]

    assert (agent.workspace, list(agent.skills)) == (True, [tmp_path.resolve() / "skills"])
    with pytest.raises(ConfigError, match="reads its skills as files"):
        Agent(name="a", skills=[tmp_path], workspace=False)

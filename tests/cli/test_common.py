import subprocess
import sys

from tipray.cli.common import print_next_command, print_table

HOSTILE_TEXT = "a\x1b[2J\n\u202e'\\$(echo)é"


def test_table_escapes_control_characters(capsys):
    print_table([HOSTILE_TEXT], [[HOSTILE_TEXT]])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert all(line.isprintable() for line in lines)


def test_next_command_is_printable_and_round_trips_through_bash(capsys):
    print_next_command(HOSTILE_TEXT)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.isprintable()
    script = line.replace("Next: tipray", "printf %s")
    assert subprocess.check_output(["bash", "-c", script]).decode() == HOSTILE_TEXT


def test_help_does_not_import_logging():
    command = [sys.executable, "-X", "importtime", "-m", "tipray", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " cyclopts\n" in imports
    assert " logging\n" not in imports

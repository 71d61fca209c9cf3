import time

from tipray.core.progress import track_progress


def test_progress_without_terminal_logs_rate_and_remaining_time(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("rich.console.monotonic", lambda: clock[0], raising=False)
    with track_progress("Scoring", 6000) as advance:
        for _ in range(2):
            clock[0] += 100  # longer than Rich's default window
            advance(1000)
    assert capsys.readouterr().err == "Scoring: 2,000/6,000 rows, 10/s, 0:06:40 left\n"


def test_fast_work_prints_nothing(monkeypatch, capsys):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with track_progress("Scoring", 10) as advance:
        advance(10)
    assert capsys.readouterr().err == ""

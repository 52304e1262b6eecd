import threading

from treadle.runtime.system.threads import Abandoned, abandon


def test_an_abandoned_thread_stops_although_it_catches_every_exception():
    has_started = threading.Event()
    endings = []

    def loop_for_ever():
        try:
            has_started.set()
            while True:
                try:
                    int("no number")
                except Exception:
                    continue
        except Abandoned:
            endings.append("abandoned")

    thread = threading.Thread(target=loop_for_ever, daemon=True)
    thread.start()
    has_started.wait()
    abandon(thread)
    thread.join(timeout=30)
    assert endings == ["abandoned"]

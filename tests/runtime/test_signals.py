import signal

import pytest

from opslib.runtime.signals import ignore_signals, interrupt_on_sigterm


@pytest.fixture(autouse=True)
def reset_sighup_handler():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


def test_interrupt_on_sigterm_repeated_sighup_interrupts_once():
    with interrupt_on_sigterm():
        with pytest.raises(KeyboardInterrupt):
            signal.getsignal(signal.SIGHUP)(signal.SIGHUP, None)
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_interrupt_on_sigterm_under_nohup_keeps_ignoring_sighup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with interrupt_on_sigterm():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_ignore_signals_while_entered_ignores_sighup():
    with ignore_signals():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN

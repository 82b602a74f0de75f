import signal

# A shell's background job ignores SIGINT, and so would every process on which a test presses Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

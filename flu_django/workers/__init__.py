"""What relays and consumers share.

A process runs one or more work loops (`drain.WorkLoop`), each on a thread of its own:

    worker = Worker("consumer", serves=["billing"], priority=0)
    leases = Leases(worker, ["billing"])  # Only where one worker at a time may work.
    while not stopping:
        worker.beat(lambda: {"lag": ...})
        if leases.claim():
            ...                           # Take work.
        elif nothing_in_flight:
            leases.release()

`drain.serve(loops, timeout)` runs them until a signal, and shuts them down. `registry.list_workers()` shows them.
"""

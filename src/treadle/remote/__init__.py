"""Lets workers anywhere on the internet sample for a run, over HTTP.

The loop, the buffer and the learner are the same as ever. What differs from a cluster is that a
worker may be behind a firewall, slow to download, gone at any moment, and dishonest. So the run
never calls a worker. Each worker sends heartbeats, and gets its work in the replies.

        the run's process                                          a worker's process
    loop - RemoteWorkerPool - Coordinator  <-- heartbeat: results -- WorkerClient - Worker
                  |                |       -- reply: leases, offer -->    |
              validator       Dispatcher   -- blocks of weights -->  Downloader <-> other workers

Read in this order:

1. `protocol`: every message. The heartbeat and its reply are the heart of it.
2. `client`: a worker's side. It samples, sends heartbeats and downloads weights, all at once.
3. `coordinator` and `dispatch`: the run's server, and how it decides who samples what.
4. `pool`: all of this as the loop's one `Worker`. What comes back is checked before it is trained
   on, by `validator` with the help of `payloads` and `verification`.
5. `blocks`, `broadcast`, `downloader` and `relay`: how a version reaches many workers at once.
6. `capacity`: how many workers keep the learner busy, and which are the cheapest that do.

`service`, `tokens`, `connection` and `retry` are the plumbing of HTTP. `local` adds the run's own
workers on Ray to the pool, and `ledger` records what each worker has done and cost.

When a process dies, or misbehaves:

- A worker that falls silent is taken for gone, and its leases go to the others. If it comes back,
  it joins again and resumes its downloads from its disk.
- A worker that is merely slow has its lease given to an idle worker too. The first result counts.
- A worker whose results fail the checks is barred, and what it has sent but has not yet been
  trained on is sampled again.
- A relay that is slow, gone or wrong is passed over for the next one up the tree.
- If the run dies, its workers keep trying, and join it again when it is resumed.
"""

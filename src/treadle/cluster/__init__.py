"""Runs the loop's workers and its learner as processes on a Ray cluster. It knows no domain.

The driver, which is the process that the user started, keeps the loop and the buffer. To the loop,
all worker processes are one `Worker`, and all of the learner's ranks are one `Learner`.

                    leases                          batches
      WorkerProcess <------ WorkerPool | RayLearner ------> RankProcess
        (several)   ------>       (the driver)      <------  (several)
            |       groups                          metrics      ^
            +------------------ fetches weights -----------------+

A worker's weights do not pass through the driver. Each rank keeps its shard of the newest versions,
the driver passes on their checksums, and a worker fetches what its node lacks from the ranks.

Read in this order:

1. `actor`: one process on the cluster, and how the driver calls it without blocking.
2. `workers` and `worker_process`: the driver's side of sampling, and a worker's.
3. `learners`, `ranks` and `rank_process`: the same for learning.
4. `weights`: how a new version reaches a worker.

The rest is set-up. `settings` and `resources` divide the cores and GPUs, `session` joins or starts
the cluster, `shipping` takes the user's files to the nodes, and `rewards` runs rewards on nodes of
their own. `ray_internals` holds every use of Ray's private modules.

When a process dies, or stops answering:

- A worker is replaced, and the buffer leases its rows again. Nothing that was learned is lost.
- A rank takes the other ranks with it, because they may be waiting for it in a collective. New
  ranks start, and the run goes back to its last checkpoint.
- A reward process takes its worker with it, which is then replaced like any other.
- The driver takes all actors with it, and the user resumes from the last checkpoint. `reaper` ends
  a private cluster's processes, and `scratch` removes the temporary folders.
"""

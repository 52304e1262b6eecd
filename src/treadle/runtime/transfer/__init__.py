"""How weights travel from the learner to workers in other processes.

After every step each worker needs the new weights. They can be gigabytes, and a step changes few
of them by enough to show in bfloat16. So a worker fetches only what differs from what it holds.

- A *version* is the trainable tensors after one step. It never changes once it is published.
- A *chunk* is a fixed stretch of a version, of up to 32 MB. Each learner rank cuts its own shard
  into chunks and serves them, so no process has to gather the whole model.
- A *delta* is the exact difference between a chunk and the same chunk one version earlier.
- A *blob* is what travels: a whole ("dense") chunk, or a delta. Its name is its *digest*, the
  SHA-256 of its bytes, so it may come from any cache or relay and still be checked.
- A *manifest* is the small table of contents of a version. For each chunk it gives the digest of
  the contents, one dense blob to start from, and a chain of recent deltas.

Here is one chunk over four versions, as the manifest of version 3 describes it:

    version     0           1           2           3
    contents    A --d1-->   B --d2-->   C --d3-->   D       dense: A, deltas: d1 d2 d3, digest: D

A worker that holds C fetches d3. One that skipped a version holds B, and fetches d2 and d3. One
that has just joined fetches A and all three deltas. Each then checks that its result hashes to D,
and hands the version to its sampler only when every chunk does.

Read `manifest` for the records, `publisher` for the learner's side, `receiver` for the worker's
side, and `deltas` for the encoding. `cache` lets the workers of one machine share downloads. This
package moves no bytes itself: Ray and HTTP each supply a function that fetches a blob.
"""

"""The queue behind `@serve.batch`. One call goes batcher, queue, inflight, executor."""

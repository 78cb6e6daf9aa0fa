"""The `native` engine: the stock layers as recorded kernel calls, with hand-written backward passes."""

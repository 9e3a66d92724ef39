"""The store, which is the durable record of a study."""

//! Tests that need no privileges. `tests/tests/queues` runs every kind of queue through one suite.

mod ring;
mod virtio;
mod virtio_requirements;

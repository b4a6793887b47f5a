//! Tests of the daemon's library that need no root.

mod control;
mod dataplane;
mod switch;

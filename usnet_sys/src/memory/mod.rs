//! Memory mappings, shared and private.

mod mapping;
mod pages;

pub use mapping::{Mapping, sealed_memory};
pub use pages::Pages;

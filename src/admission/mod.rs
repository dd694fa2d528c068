//! Decides who gets a connection, a descriptor or memory, so that no client and no site can take it all.

mod counts;
mod limits;
mod memory;

pub use counts::{Admission, ClientCharge, ConnectionPermit, DescriptorPermit};
pub use limits::Limits;
pub use memory::{MemoryBudget, MemoryCharge};

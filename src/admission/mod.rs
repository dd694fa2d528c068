//! Decides who gets in, and who gets a connection, a descriptor or memory, so that no client and no site can take it all.

mod client_key;
mod counts;
mod disk_space;
mod limits;
mod memory;
mod networks;
mod passwords;
mod rates;

pub use client_key::client_key;
pub use counts::{Admission, ClientCharge, ConnectionPermit, DescriptorPermit};
pub use disk_space::DiskCharge;
pub use limits::Limits;
pub use memory::{MemoryBudget, MemoryCharge};
pub use networks::Networks;
pub use passwords::PasswordFile;
pub use rates::{RateLimit, Spent};

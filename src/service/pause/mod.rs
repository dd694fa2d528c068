//! What a shard needs in order to move its connections to another process in an upgrade.
//!
//! A service asks at each point where it could pause. Once the [`MoveQueue`] gives it a permit, it returns, and `conn`
//! turns the connection into a [`state::Detached`] and offers that.

mod queue;
pub mod state;

pub use queue::{MoveQueue, MoveStatus, Offer, OfferResult};

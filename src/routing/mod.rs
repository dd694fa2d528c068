//! A listener's loaded configuration, and the choice of a route in it. Nothing here does I/O.
//!
//! The planner builds a [`frontend::Frontend`] for each listener. [`handshake`] chooses a connection's route in it, and
//! [`routes`] a request's. [`guards`] finds what a request must pass on its way there.

pub mod coalescing;
pub mod frontend;
pub mod guards;
pub mod handshake;
mod id;
pub mod paths;
pub mod routes;
pub mod settings;

pub use id::{PerRoute, RouteId};

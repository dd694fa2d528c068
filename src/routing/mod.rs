//! A listener's loaded configuration, and the choice of a route in it. Nothing here does I/O.

pub mod coalescing;
pub mod frontend;
pub mod routes;
pub mod settings;

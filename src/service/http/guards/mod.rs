//! Decides whether a request may reach its route's handler.
//!
//! A guard is a function in a file of its own, which [`check`] calls. It runs before any file is opened or any backend
//! is chosen, and refuses by returning an error with the status for the client. It goes by `Exchange::client_address`,
//! and a guard that its route does not configure costs one branch.

mod certificate;

use super::client::Client;
use super::error::RequestError;
use super::exchange::Exchange;
use super::route::ChosenRoute;
use crate::routing::frontend::Frontend;

pub fn check<C: Client>(
    exchange: &mut Exchange<'_, C>,
    frontend: &Frontend,
    chosen: &ChosenRoute<'_>,
) -> Result<(), RequestError> {
    certificate::check(exchange, frontend, chosen)
}

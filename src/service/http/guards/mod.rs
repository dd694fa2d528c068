//! Decides whether a request may reach its route's handler.
//!
//! The guards run before any file is opened or any backend is chosen. Each goes by `Exchange::client_address`, and refuses
//! by returning an error with the status for the client.

pub mod certificate;
mod forward_auth;
mod password;

use super::client::Client;
use super::error::RequestError;
use super::exchange::Exchange;
use super::handlers::Answered;
use super::route::ChosenRoute;
use crate::http::{BodyLength, StatusCode};
use crate::routing::guards::Guard;
use crate::service::address_guards::{self, Refusal};
use crate::telemetry::outcome::Reason;

/// Returns how the request has ended if a guard has answered it.
pub async fn check<C: Client>(
    exchange: &mut Exchange<'_, C>,
    chosen: &ChosenRoute<'_>,
) -> Result<Option<Answered>, RequestError> {
    for guard in &chosen.guards {
        match guard {
            Guard::MaxBody(limit) => match exchange.request.length {
                BodyLength::Known(length) if length > *limit => return Err(Reason::BodyTooLarge.into()),
                BodyLength::Unknown => exchange.client.limit_body(*limit),
                _ => {}
            },
            Guard::Password(file) => password::check(exchange, file).await?,
            Guard::ForwardAuth(service) => {
                if !Box::pin(forward_auth::check(exchange, chosen.route, service)).await? {
                    return Ok(Some(Answered::Whole(Reason::AuthRefused.into())));
                }
            }
            guard => check_address(exchange, guard)?,
        }
    }
    Ok(None)
}

fn check_address<C>(exchange: &mut Exchange<'_, C>, guard: &Guard) -> Result<(), RequestError> {
    match address_guards::check(exchange.connection, guard, exchange.client_address.ip()) {
        Ok(()) => Ok(()),
        Err(Refusal { reason, retry_after: None }) => Err(RequestError::new(reason, StatusCode::FORBIDDEN)),
        Err(Refusal { reason, retry_after: Some(wait) }) => {
            exchange.client.add_field("Retry-After", wait.as_secs_f64().ceil().to_string().as_bytes());
            Err(RequestError::new(reason, StatusCode::TOO_MANY_REQUESTS))
        }
    }
}

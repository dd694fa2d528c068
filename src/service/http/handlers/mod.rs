//! The last step: what answers a request.
//!
//! A handler sends one whole reply through `Exchange::client`, or returns an error. If no reply has begun by then, the
//! client gets the error's status.

mod answered;
pub mod files;
mod proxy;
mod redirect;

pub use self::answered::{Answered, Unfinished, Upgraded};
pub use self::proxy::ProxiedReply;
use super::client::Client;
use super::error::RequestError;
use super::exchange::Exchange;
use crate::http::StatusCode;
use crate::routing::frontend::{Handler, HttpRoute};

pub(super) async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    route: &HttpRoute,
) -> Result<Answered, RequestError> {
    match &route.handler {
        Handler::Proxy(upstream) => proxy::serve(exchange, route, upstream).await,
        Handler::Files(site) => files::serve(exchange, site).await,
        Handler::Redirect(base) => redirect::serve(exchange, base.as_deref()).await,
        Handler::NotFound => Err(RequestError::refusal(StatusCode::NOT_FOUND)),
    }
}

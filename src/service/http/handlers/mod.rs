//! The last step: what answers a request.
//!
//! A handler sends one whole reply through `Exchange::client`, or returns an error. If no reply has begun by then, the
//! client gets the error's status.

mod answered;
pub mod files;
pub(super) mod proxy;
mod redirect;

pub use self::answered::{Answered, Unfinished, Upgraded};
pub use self::proxy::PausedProxyReply;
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
        Handler::Files(site, backends) => match (files::serve(exchange, site).await?, backends) {
            (Some(answered), _) => Ok(answered),
            (None, Some(upstream)) => Box::pin(proxy::serve(exchange, route, upstream)).await,
            (None, None) => Err(RequestError::routine(StatusCode::NOT_FOUND)),
        },
        Handler::Redirect(to) => redirect::serve(exchange, to).await,
        Handler::Respond(status, page) => Ok(exchange.respond(*status, page).await.map(|()| Answered::completed())?),
        Handler::NotFound => Err(RequestError::routine(StatusCode::NOT_FOUND)),
    }
}

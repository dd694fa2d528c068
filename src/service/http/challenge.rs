//! Answers ACME's HTTP-01 challenges. This comes before the guards, since a CA could not pass them.

use super::client::Client;
use super::error::RequestError;
use super::exchange::Exchange;
use super::handlers::Answered;
use super::route::ChosenRoute;
use crate::http::{Response, StatusCode};
use crate::routing::frontend::{Frontend, Handler};
use crate::service::challenges;

/// Returns `None` unless the request is for a pending challenge.
///
/// A CA asks in the clear, or follows a redirect. Otherwise the path is its application's.
pub async fn answer<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: &Frontend,
    chosen: &ChosenRoute<'a>,
) -> Result<Option<Answered>, RequestError> {
    let may_be_asked = || chosen.service.tls.is_none() || matches!(chosen.route.handler, Handler::Redirect(_));
    let Some(pending) = frontend.challenges.as_ref().filter(|_| may_be_asked()) else { return Ok(None) };
    let Exchange { connection, deadline, request, .. } = exchange;
    let Some(text) = challenges::http_answer(connection, deadline, pending, request.host(), request.path()).await
    else {
        return Ok(None);
    };
    exchange.set_route(chosen.route);
    exchange.reply(Response::for_text(StatusCode::OK, "text/plain", &text), text.as_bytes()).await?;
    Ok(Some(Answered::completed()))
}

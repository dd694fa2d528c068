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
/// Only a route that redirects answers one. On any other, the path is its application's.
pub async fn answer<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: &Frontend,
    chosen: &ChosenRoute<'a>,
) -> Result<Option<Answered>, RequestError> {
    let (Handler::Redirect(_), Some(pending)) = (&chosen.route.handler, &frontend.challenges) else { return Ok(None) };
    let Exchange { connection, deadline, request, .. } = exchange;
    let Some(text) = challenges::http_answer(connection, deadline, pending, request.host(), request.path()).await
    else {
        return Ok(None);
    };
    exchange.set_route(chosen.route);
    exchange.reply(Response::for_text(StatusCode::OK, "text/plain", &text), &text).await?;
    Ok(Some(Answered::completed()))
}

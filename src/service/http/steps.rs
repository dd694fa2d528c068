//! A request's way: the steps that every request takes, in order.

use super::client::Client;
use super::error::RequestError;
use super::exchange::Exchange;
use super::handlers::{self, Answered};
use super::{challenge, grpc, guards, rewrite, route};
use crate::http::StatusCode;
use crate::routing::RouteId;
use crate::routing::frontend::Frontend;
use crate::telemetry::outcome::{Outcome, Reason};

/// Answers one request, and logs and counts it. An error means that the reply was cut off, or never began.
///
/// `frontend` is the configuration in force, or `None` if a reload has removed the listener. `refusal` is set for a
/// request that could not be read.
pub async fn answer<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: Option<&'a Frontend>,
    refusal: Option<StatusCode>,
) -> Result<Answered, Outcome> {
    exchange.error_pages = frontend.and_then(|it| it.services[RouteId::LISTENER].http()).map(|own| &own.error_pages);
    let stepped = match (refusal, frontend) {
        (None, Some(frontend)) => take_steps(exchange, frontend).await,
        (None, None) => {
            exchange.client.end_connection();
            Err(RequestError::routine(StatusCode::MISDIRECTED_REQUEST))
        }
        (Some(status), _) => {
            if let Some(route) = frontend.and_then(|frontend| route::of_unread_request(exchange, frontend)) {
                exchange.set_route(route);
            }
            let is_late = status == StatusCode::REQUEST_TIMEOUT;
            Err(RequestError::new(if is_late { Reason::RequestTimeout } else { Reason::BadRequest }, status))
        }
    };
    let mut result = match stepped {
        Ok(answered) => Ok(answered),
        Err(RequestError { outcome, status: Some(status) }) if exchange.client.status.is_none() => {
            Box::pin(exchange.refuse(status)).await.map(|()| Answered::Whole(outcome))
        }
        Err(RequestError { outcome, status: Some(status) }) if exchange.request.is_grpc() => {
            exchange.client.finish(&grpc::trailers(status)).map(|()| Answered::Whole(outcome))
        }
        Err(error) => Err(error.outcome),
    };
    if exchange.client.is_compressing() && result.is_ok() {
        result = exchange.flush_reply().await.and(result);
    }
    match &result {
        Ok(Answered::Whole(outcome)) | Err(outcome) => exchange.report(outcome.reason),
        Ok(Answered::Upgraded(_)) => {
            exchange.connection.set_idle_timeout(exchange.timeouts.idle);
            exchange.report(Reason::Completed);
        }
        Ok(Answered::Paused(_)) => {}
    }
    result
}

async fn take_steps<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: &'a Frontend,
) -> Result<Answered, RequestError> {
    route::resolve_client(exchange, frontend);
    let chosen = route::choose(exchange, frontend)?;
    if let Some(answered) = challenge::answer(exchange, frontend, &chosen).await? {
        return Ok(answered);
    }
    guards::certificate::check(exchange, frontend, &chosen)?;
    exchange.set_route(chosen.route);
    if chosen.host_service.speaks_http3() && !exchange.connection.is_quic {
        exchange.client.http3_port = Some(exchange.connection.settings.listener.port());
    }
    if let Some(answered) = guards::check(exchange, &chosen).await? {
        return Ok(answered);
    }
    rewrite::apply(exchange, &chosen);
    handlers::serve(exchange, chosen.route).await
}

//! Finds a request's route, and has it answered.

use std::borrow::Cow;

use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::client::Client;
use super::exchange::{Exchange, plain};
use super::handlers::files::{self, Download};
use super::handlers::proxy::{self, Upgraded};
use crate::http::forward::Origin;
use crate::http::{Response, Status, path};
use crate::routing::frontend::{Frontend, Handler, HttpRoute, Service, Target};
use crate::service::challenges;
use crate::telemetry::outcome::{Outcome, Reason};

/// How a request has ended whose reply is whole. A reply that was cut off is an error instead.
pub enum Answered {
    /// The outcome is `Completed` unless the reply is one of our own for a failure.
    Whole(Outcome),
    Upgraded(Upgraded),
    /// The reply is not whole yet, but its connection is to move to a new process first.
    Paused(Box<Download>),
}

/// `frontend` is the configuration in force. `refusal` is set for a request that could not be read.
pub async fn answer<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: Option<&'a Frontend>,
    refusal: Option<Status>,
) -> Result<Answered, Outcome> {
    exchange.route = exchange.session.fixed_route.as_deref();
    let result = match refusal {
        Some(status) => {
            let reason = if status == Status::REQUEST_TIMEOUT { Reason::RequestTimeout } else { Reason::BadRequest };
            exchange.refuse(status).await.map(|()| Answered::Whole(reason.into()))
        }
        None => handle(exchange, frontend).await,
    };
    match &result {
        Ok(Answered::Whole(outcome)) | Err(outcome) => exchange.report(outcome.reason),
        Ok(Answered::Upgraded(_)) => exchange.report(Reason::Completed),
        Ok(Answered::Paused(_)) => {}
    }
    result
}

async fn handle<'a, C: Client>(
    exchange: &mut Exchange<'a, C>,
    frontend: Option<&'a Frontend>,
) -> Result<Answered, Outcome> {
    let completed = |()| Answered::Whole(Reason::Completed.into());
    if exchange.request.authority.is_empty() {
        let connection = exchange.connection;
        exchange.request.authority =
            connection.name().map_or_else(|| exchange.session.destination.to_string(), str::to_owned);
    }
    let (route, has_own_policy) =
        match exchange.route.map_or_else(|| choose_route(exchange, frontend), |route| Ok((route, false))) {
            Ok(chosen) => chosen,
            Err(Status::MISDIRECTED) => return exchange.refuse(Status::MISDIRECTED).await.map(completed),
            Err(status) => return exchange.refuse(status).await.map(|()| Answered::Whole(Reason::BadRequest.into())),
        };
    exchange.route = Some(route);
    exchange.has_own_policy = has_own_policy;
    match &route.handler {
        Handler::Files(site) => Ok(files::serve(exchange, site).await?.map_or_else(|| completed(()), Answered::Paused)),
        Handler::Redirect(base) => redirect(exchange, base.as_deref(), frontend).await.map(completed),
        Handler::NotFound => exchange.refuse(Status::NOT_FOUND).await.map(completed),
        Handler::Proxy(upstream) => {
            let address = exchange.connection.client.get().ip();
            let origin = Origin {
                address: exchange.session.client_ip.get_or_init(|| address.to_string().into()),
                is_tls: exchange.connection.negotiated.get().is_some(),
                is_trusted: frontend.is_some_and(|frontend| {
                    frontend.trusted_forwarders.iter().any(|network| network.contains(&address))
                }),

                certificate_name: exchange.session.certificate_name.as_deref().filter(|_| has_own_policy),
            };
            Ok(match proxy::serve(exchange, upstream, &origin, &route.request_headers).await? {
                proxy::Ending::Completed => completed(()),
                proxy::Ending::Refused(outcome) => Answered::Whole(outcome),
                proxy::Ending::Upgraded(upgraded) => Answered::Upgraded(upgraded),
            })
        }
    }
}

/// Also returns whether the route asks for client certificates.
fn choose_route<'a, C>(
    exchange: &mut Exchange<'a, C>,
    frontend: Option<&'a Frontend>,
) -> Result<(&'a HttpRoute, bool), Status> {
    // A reload may have removed the listener.
    let frontend = frontend.ok_or(Status::MISDIRECTED)?;
    let request = &mut exchange.request;
    let host = match request.host() {
        host if host.bytes().any(|byte| byte.is_ascii_uppercase()) => Cow::Owned(host.to_ascii_lowercase()),
        host => Cow::Borrowed(host),
    };
    let chosen = frontend.routes.choose_for_request(&host, request.path())?;
    let service = frontend.service(chosen.route);
    // RFC 9110, section 15.5.20: on 421 a browser tries again, with a handshake of this host's own.
    let is_met = |service: &Service| service.admits(exchange.session.policy);
    let (Target::Http(route), true) = (&service.target, is_met(service) && is_met(frontend.service(chosen.host_route)))
    else {
        return Err(Status::MISDIRECTED);
    };
    if route.strip_path {
        let stripped = path::strip_prefix(&request.target, chosen.segments);
        exchange.original_target = Some(std::mem::replace(&mut request.target, stripped));
    }
    Ok((route, service.policy().is_some()))
}

async fn redirect<C: Client>(
    exchange: &mut Exchange<'_, C>,
    base: Option<&str>,
    frontend: Option<&Frontend>,
) -> Result<(), Outcome> {
    let request = &exchange.request;
    if let Some(pending) = frontend.and_then(|frontend| frontend.challenges.as_ref())
        && let Some(text) =
            challenges::http_answer(exchange.connection, exchange.deadline, pending, request.host(), request.path())
                .await
    {
        return exchange.reply(Response::for_text(Status::OK, "text/plain", &text), &text).await;
    }
    let target = utf8_percent_encode(if request.target == "*" { "/" } else { &request.target }, CONTROLS);
    let (mut response, text) = plain(Status::PERMANENT_REDIRECT);
    match base {
        Some(base) => response.fields.push_display("Location", format_args!("{base}{target}")),
        None => response.fields.push_display("Location", format_args!("https://{}{target}", request.host())),
    }
    exchange.reply(response, &text).await
}

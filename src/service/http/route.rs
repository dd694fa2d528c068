//! The first step: finds out who a request's client is, and which route the request takes.

use std::borrow::Cow;

use super::error::RequestError;
use super::exchange::Exchange;
use crate::http::{StatusCode, Version, claims};
use crate::routing::frontend::{Frontend, HttpRoute, Service};
use crate::routing::guards::Guard;
use crate::routing::routes::RequestRoute;
use crate::telemetry::outcome::Reason;

/// A request's route, with what the later steps need to know of the choice.
pub struct ChosenRoute<'a> {
    pub route: &'a HttpRoute,
    /// The service of that route.
    pub service: &'a Service,
    /// The service that a handshake for the request's host gets. It differs where a path has chosen the route.
    pub host_service: &'a Service,
    /// How many segments of the path the route has matched.
    pub segments: usize,
    /// What the request must pass, in that order.
    pub guards: Vec<&'a Guard>,
}

/// Behind a trusted forwarder, the client is whom that names. Every later step goes by this one address.
pub fn resolve_client<C>(exchange: &mut Exchange<'_, C>, frontend: &Frontend) {
    let peer = exchange.connection.client.get();
    exchange.is_forwarded = frontend.is_forwarder(peer.ip());
    if exchange.is_forwarded {
        exchange.client_address =
            claims::forwarded_client(&exchange.request.fields, peer, |hop| frontend.is_forwarder(hop));
    }
}

pub fn choose<'a, C>(exchange: &mut Exchange<'_, C>, frontend: &'a Frontend) -> Result<ChosenRoute<'a>, RequestError> {
    if exchange.request.authority.is_empty() {
        let name = exchange.connection.name();
        exchange.request.authority = name.map_or_else(|| exchange.session.destination.to_string(), str::to_owned);
    }
    if let Some((service, route)) = by_handshake(exchange, frontend) {
        let guards = service.guards.iter().map(|guard| &**guard).collect();
        return Ok(ChosenRoute { route, service, host_service: service, segments: 0, guards });
    }
    let request = &exchange.request;
    let host = match request.host() {
        host if host.bytes().any(|byte| byte.is_ascii_uppercase()) => Cow::Owned(host.to_ascii_lowercase()),
        host => Cow::Borrowed(host),
    };
    let ambiguous = |_| RequestError::new(Reason::AmbiguousPath, StatusCode::BAD_REQUEST);
    let host = frontend.routes.match_host(&host);
    let RequestRoute { route, segments } = frontend.routes.choose_for_request(&host, request).map_err(ambiguous)?;
    let guards = frontend.guards_of(request, &host, route).map_err(ambiguous)?;
    let service = &frontend.services[route];
    // RFC 9110, section 15.5.20: on 421 a browser tries again, with a handshake of this host's own.
    let speaks_version = request.version != Version::Http3 || frontend.services[host.route].speaks_http3();
    let route = service.http().filter(|route| !route.is_chosen_by_handshake && speaks_version);
    let route = route.ok_or_else(|| RequestError::routine(StatusCode::MISDIRECTED_REQUEST))?;
    Ok(ChosenRoute { route, service, host_service: &frontend.services[host.route], segments, guards })
}

/// A request that could not be read has a route only if its handshake decides that.
pub fn of_unread_request<'a, C>(exchange: &Exchange<'_, C>, frontend: &'a Frontend) -> Option<&'a HttpRoute> {
    by_handshake(exchange, frontend).map(|(_, route)| route)
}

/// Such a route never agrees on HTTP/2, over which browsers send the requests of other hosts too.
fn by_handshake<'a, C>(exchange: &Exchange<'_, C>, frontend: &'a Frontend) -> Option<(&'a Service, &'a HttpRoute)> {
    if !frontend.has_handshake_routes || exchange.request.version.has_streams() {
        return None;
    }
    let service = exchange.session.handshake_service(exchange.connection, frontend);
    Some((service, service.http().filter(|route| route.is_chosen_by_handshake)?))
}

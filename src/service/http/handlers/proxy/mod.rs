//! Passes a request to a backend, and its reply back.
//!
//! This file prepares the request. [`over_http1`] and [`over_http2`] find it a connection and decide when to try again, a
//! [`backend`] speaks the protocol, and [`transfer`] moves the bytes.

mod backend;
mod buffer;
mod dial;
mod error;
mod gather;
mod over_http1;
mod over_http2;
mod paused;
mod reply;
mod reuse;
mod timers;
mod transfer;
mod upload;

use self::dial::Dialer;
pub use self::paused::PausedProxyReply;
use super::answered::Answered;
use crate::config::BackendProtocol;
use crate::http::forward::{self, Sender};
use crate::routing::frontend::HttpRoute;
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::upstream::connect::Upstream;

pub async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    route: &HttpRoute,
    upstream: &Upstream,
) -> Result<Answered, RequestError> {
    let Exchange { connection, session, .. } = *exchange;
    let listed = connection.requests.add(&route.label);
    // A gRPC call may wait for the reply before it ends.
    let request = &exchange.request;
    if route.buffers_uploads && !request.length.is_empty() && !request.is_grpc() {
        Box::pin(buffer::take_whole(exchange, None)).await?;
    }
    if route.has_placeholders || !exchange.own_fields.is_empty() {
        let rules =
            if route.has_placeholders { &exchange.fill(&route.request_rules.set) } else { &route.request_rules.set };
        exchange.own_fields.apply(rules);
    }
    let sender = Sender {
        address: session.peer_ip(connection),
        is_tls: connection.negotiated.get().is_some(),
        is_forwarder: exchange.is_forwarded,
        certificate_name: session.certificate_name.as_deref().filter(|_| route.asks_for_certificate),
    };
    forward::prepare_request(&mut exchange.request, &sender, &route.request_rules, &exchange.own_fields);

    let dialer = Dialer::new(route, upstream);
    match upstream.protocol {
        BackendProtocol::Http1 => over_http1::serve(exchange, dialer, &listed).await,
        BackendProtocol::Http2 => {
            Box::pin(over_http2::serve(exchange, dialer, &listed)).await.map(|()| Answered::completed())
        }
    }
}

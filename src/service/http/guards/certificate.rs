//! Holds a request to the client-certificate policies of its host and its route, whatever name its handshake had.

use rustls::pki_types::UnixTime;

use crate::http::StatusCode;
use crate::routing::frontend::{Frontend, Service};
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::service::http::route::ChosenRoute;
use crate::service::http::session::Session;

/// A client that is refused gets 421, on which a browser tries again with a handshake of this host's own.
pub fn check<C: Client>(
    exchange: &mut Exchange<'_, C>,
    frontend: &Frontend,
    chosen: &ChosenRoute<'_>,
) -> Result<(), RequestError> {
    let session = exchange.session;
    let is_met = || [chosen.service, chosen.host_service].iter().all(|service| service.admits(session.policy.get()));
    if is_met() {
        return Ok(());
    }
    // The policy that the handshake has met changes whenever one of its files does, as with each new revocation list.
    let own = session.handshake_service(exchange.connection, frontend);
    if own.policy() != session.policy.get() {
        if !session.has_failed_recheck.get() && still_meets(session, own) {
            session.policy.set(own.policy());
        } else {
            session.has_failed_recheck.set(true);
            exchange.client.end_connection();
        }
    }
    if is_met() { Ok(()) } else { Err(RequestError::routine(StatusCode::MISDIRECTED_REQUEST)) }
}

/// Verifies the certificate anew. The client has proved in its handshake that it has the key.
fn still_meets(session: &Session, service: &Service) -> bool {
    let Some(policy) = service.client_policy() else { return false };
    match &session.peer.certificate {
        Some(leaf) => {
            policy.verifier.verify_client_cert(&leaf[..].into(), &leaf.intermediates, UnixTime::now()).is_ok()
        }
        // A client that was never asked may have a certificate to show.
        None => session.policy.get().is_some() && !policy.verifier.client_auth_mandatory(),
    }
}

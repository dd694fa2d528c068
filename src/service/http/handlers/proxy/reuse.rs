//! Finds a request its backend connection, and decides who may use that connection next.
//!
//! A backend that leaves a body unread, or sends one after HEAD, puts its connection out of step, and the next request
//! on it gets the wrong reply. So by default a connection is shared only while that cannot have happened.

use std::sync::Arc;
use std::time::Duration;

use super::backend::Reuse;
use super::dial::Dialer;
use crate::admission::ClientCharge;
use crate::config::BackendReuse;
use crate::http::{Kind, Method};
use crate::runtime::deadline;
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::upstream::connect::Purpose;
use crate::upstream::endpoint::Endpoint;
use crate::upstream::idle::{BackendConnection, MAX_IDLE, Scope};
use crate::upstream::pool::Pick;

/// A request that cannot be repeated takes no older connection, since the backend may be about to close that.
const MAX_IDLE_WITHOUT_RETRY: Duration = Duration::from_secs(1);

/// A backend connection while one request has it.
pub struct CheckedOut {
    pub connection: Box<BackendConnection>,
    pub pick: Pick,
    pub is_reused: bool,
    holder: Holder,
}

impl CheckedOut {
    pub fn is_login(&self) -> bool {
        self.holder == Holder::Login
    }
}

/// Whose a connection is. A later variant is the narrower.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Anyone,
    /// It may be out of step, or its PROXY header names the client.
    Client,
    /// The client has logged it in.
    Login,
}

/// Where one request's connections come from and go to, over all its tries.
pub struct Checkout<'a> {
    pub dialer: Dialer<'a>,
    pub is_repeatable: bool,
    /// This is cleared once a reused connection has failed.
    pub may_reuse: bool,
}

impl<'a> Checkout<'a> {
    pub fn new<C>(exchange: &Exchange<'_, C>, dialer: Dialer<'a>) -> Self {
        Self {
            dialer,
            // RFC 9110, section 9.2.2. A body is not kept, so it cannot be sent again.
            is_repeatable: exchange.request.method.is_idempotent() && exchange.request.length.is_empty(),
            may_reuse: true,
        }
    }

    /// Takes the client's login if it has one, or else an idle connection to the next backend, or else a new one.
    pub async fn take<C: Client>(&mut self, exchange: &mut Exchange<'_, C>) -> Result<CheckedOut, RequestError> {
        let client = exchange.client_address.ip();
        let own = exchange.session.own_backends().filter(|_| self.may_reuse);
        if let Some((connection, pick)) =
            own.and_then(|own| own.take_login(client, self.dialer.kind, &self.dialer.upstream.pool))
        {
            return Ok(CheckedOut { connection, pick, is_reused: true, holder: Holder::Login });
        }
        let least = match () {
            () if exchange.request.has_connection_login() => Holder::Login,
            () if self.dialer.upstream.send_proxy.is_some() => Holder::Client,
            () => Holder::Anyone,
        };
        let pick = self.dialer.upstream.pool.pick(client, &self.dialer.tried, deadline::now());
        match (pick.as_ref().and_then(|pick| self.take_idle(exchange, pick.lease.endpoint())), pick) {
            (Some((connection, holder)), Some(pick)) => {
                Ok(CheckedOut { connection, pick, is_reused: true, holder: holder.max(least) })
            }
            (_, pick) => {
                let purpose =
                    if self.is_repeatable { Purpose::RepeatableRequest } else { Purpose::UnrepeatableRequest };
                let (connection, pick) = Box::pin(self.dialer.connect(exchange, pick, purpose)).await?;
                Ok(CheckedOut { connection, pick, is_reused: false, holder: least })
            }
        }
    }

    fn take_idle<C>(
        &self,
        exchange: &Exchange<'_, C>,
        endpoint: &Arc<Endpoint>,
    ) -> Option<(Box<BackendConnection>, Holder)> {
        let shared = self.shared_scope().filter(|_| self.may_reuse)?;
        let max_idle = if self.is_repeatable { MAX_IDLE } else { MAX_IDLE_WITHOUT_RETRY };
        let idle = &exchange.connection.shard.idle_backends;
        let take_shared = || Some((idle.take(shared, endpoint, self.dialer.kind, max_idle)?, Holder::Anyone));
        let take_own = || {
            Some((
                idle.take(exchange.session.own_backends()?.scope(), endpoint, self.dialer.kind, max_idle)?,
                Holder::Client,
            ))
        };
        // A request with a body would take a shared connection away from the other clients.
        if exchange.request.length.is_empty() {
            take_shared().or_else(take_own)
        } else {
            take_own().or_else(take_shared)
        }
    }

    fn shared_scope(&self) -> Option<Scope> {
        match self.dialer.route.backend_reuse {
            BackendReuse::Safe => Some(Scope::Shared),
            BackendReuse::Always => Some(Scope::AlwaysShared),
            BackendReuse::Never => None,
        }
    }

    /// Whether the connection may be kept, as far as that can be told before the request is sent.
    ///
    /// If not, the backend is asked to close it. It then takes no unread body for another request.
    pub fn may_keep<C>(&self, exchange: &Exchange<'_, C>, backend: &CheckedOut) -> bool {
        let request = &exchange.request;
        let is_risky = !request.length.is_empty() || request.method == Method::HEAD;
        let reuse = if is_risky { Reuse::MaybeOutOfSync } else { Reuse::InSync };
        self.next_holder(exchange, backend, reuse).is_some() || request.fields.has(Kind::Upgrade)
    }

    /// Keeps or closes a connection whose request and reply were whole.
    pub fn put_back<C>(&self, exchange: &Exchange<'_, C>, backend: CheckedOut, reuse: Reuse, charge: ClientCharge) {
        let Exchange { connection, session, .. } = *exchange;
        let limit = connection.settings.limits.idle_backends_per_shard;
        match (self.next_holder(exchange, &backend, reuse), self.shared_scope()) {
            (Some(Holder::Anyone), Some(scope)) => connection.shard.idle_backends.put(scope, backend.connection, limit),
            (Some(Holder::Client), _) => session.own_backends_or_new(connection).put_idle(backend.connection, limit),
            (Some(Holder::Login), _) => {
                session.own_backends_or_new(connection).put_login(
                    exchange.client_address.ip(),
                    backend.connection,
                    charge,
                );
            }
            _ => backend.connection.close(),
        }
    }

    /// Returns `None` if the connection must be closed.
    fn next_holder<C>(&self, exchange: &Exchange<'_, C>, backend: &CheckedOut, reuse: Reuse) -> Option<Holder> {
        match (reuse, backend.holder, self.dialer.route.backend_reuse) {
            (Reuse::Never, ..) => None,
            (_, Holder::Login, _) => Some(Holder::Login),
            (_, _, BackendReuse::Never) => None,
            (Reuse::InSync, holder, _) | (_, holder, BackendReuse::Always) => Some(holder),
            // A forwarder's connection carries many people, so nothing can be its own.
            (Reuse::MaybeOutOfSync, _, BackendReuse::Safe) => (!exchange.is_forwarded).then_some(Holder::Client),
        }
    }
}

//! Asks for a password by Basic authentication (RFC 7617).

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64;
use zeroize::Zeroizing;

use crate::admission::{PasswordFile, client_key};
use crate::http::{Kind, Request, StatusCode};
use crate::runtime::deadline::Interrupt;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::telemetry::outcome::Reason;

/// SHA-crypt's time grows with the square of a password's length.
const MAX_ENCODED: usize = 1024;
/// Clients are spread over this many queues, which take turns. So one that guesses holds up few others.
const QUEUES: u64 = 64;

/// A user's name, a colon and the password.
struct Login {
    text: Zeroizing<Vec<u8>>,
    colon: usize,
}

impl Login {
    /// With two of them, a backend could believe the one that was not checked.
    fn of(request: &Request) -> Option<Self> {
        let mut values = request.fields.values(Kind::Authorization);
        let value = values.next().filter(|value| value.len() <= MAX_ENCODED && values.next().is_none())?;
        let (_, encoded) = value.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
        let text = Zeroizing::new(BASE64.decode(encoded.trim_ascii()).ok()?);
        Some(Self { colon: text.iter().position(|&byte| byte == b':')?, text })
    }

    fn name(&self) -> &[u8] {
        &self.text[..self.colon]
    }

    fn password(&self) -> &[u8] {
        &self.text[self.colon + 1..]
    }
}

pub async fn check<C>(exchange: &mut Exchange<'_, C>, file: &Arc<PasswordFile>) -> Result<(), RequestError> {
    let Some(login) = Login::of(&exchange.request) else { return Err(challenge(exchange, Reason::NoPassword)) };
    exchange.set_user(login.name());
    if file.remembers(login.name(), login.password()) || Box::pin(verify(exchange, file.clone(), login)).await? {
        return Ok(());
    }
    Err(challenge(exchange, Reason::WrongPassword))
}

async fn verify<C>(exchange: &Exchange<'_, C>, file: Arc<PasswordFile>, login: Login) -> Result<bool, RequestError> {
    let queue = ahash::RandomState::with_seed(0).hash_one(client_key(exchange.client_address.ip())) % QUEUES;
    let job = exchange.connection.shard.process.hashing.run(queue, move || file.verify(login.name(), login.password()));
    exchange.deadline.set(exchange.timeouts.response);
    let verified = exchange.deadline.race(job).await;
    exchange.deadline.set(exchange.timeouts.idle);
    match verified {
        Ok(Ok(is_right)) => Ok(is_right),
        Err(Interrupt::Stopped) => Err(Reason::Shutdown.into()),
        _ => Err(RequestError::new(Reason::PasswordQueue, StatusCode::SERVICE_UNAVAILABLE)),
    }
}

fn challenge<C>(exchange: &mut Exchange<'_, C>, reason: Reason) -> RequestError {
    exchange.client.add_field("WWW-Authenticate", b"Basic realm=\"Restricted\", charset=\"UTF-8\"");
    RequestError::new(reason, StatusCode::UNAUTHORIZED)
}

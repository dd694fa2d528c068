//! Takes the order of one name from wherever it stands to its certificate. The caller holds the name's lock.
//!
//! The order's URL and key are stored before they are used, so a process that dies leaves an order to go on with.

use std::time::{Duration, Instant};

use ::http::StatusCode;
use anyhow::{Context, Result, anyhow, bail};
use futures_util::FutureExt;
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeStatus, ChallengeType, Error, Identifier, NewOrder,
    Order, OrderStatus,
};
use zeroize::Zeroizing;

use super::client::Client;
use super::dns::Record;
use super::settings::Settings;
use super::state::{State, now};
use super::{account, storage};
use crate::config::AcmeChallenge;
use crate::sys::disk::Contents;

/// An order that takes longer gives its thread to other names, and is taken up again later.
const ATTEMPT_TIME_LIMIT: Duration = Duration::from_secs(60);
/// `instant-acme` tries three nonces for a request, which a CA behind a balancer can all refuse.
const NONCE_ROUNDS: usize = 10;
/// Some CAs answer a `replaces` that they dislike with a server error, so after this many failures it may be left out.
const FAILURES_WITH_REPLACES: u32 = 8;
const BAD_NONCE: &str = "urn:ietf:params:acme:error:badNonce";
const NO_ACCOUNT: &str = "urn:ietf:params:acme:error:accountDoesNotExist";
const RATE_LIMITED: &str = "urn:ietf:params:acme:error:rateLimited";
const UNAUTHORIZED: &str = "urn:ietf:params:acme:error:unauthorized";

/// One attempt to get a certificate.
pub struct Attempt<'a> {
    pub settings: &'a Settings,
    pub client: &'a Client,
    pub name: &'a str,
    pub replaces: Option<CertificateIdentifier<'static>>,
    pub state: &'a mut State,
}

impl Attempt<'_> {
    /// Returns the key and the chain as PEM. After an error, `state.order` stays if the order can still succeed.
    pub fn run(&mut self) -> Result<Contents> {
        self.run_rounds().now_or_never().context("the ACME client is waiting for nothing")?
    }

    /// Starts again after a bad nonce, and once if the account is gone.
    async fn run_rounds(&mut self) -> Result<Contents> {
        let storage = &self.settings.storage;
        let mut has_changed_account = false;
        let mut round = 0;
        loop {
            round += 1;
            let (error, account_file) = match account::open(self.settings, self.client).await {
                Ok((account, file)) => match self.complete(&account).await {
                    Ok(bundle) => return Ok(bundle),
                    Err(error) => (error, Some(file)),
                },
                Err(error) => (error, None),
            };
            let Some(problem) = error.downcast_ref().and_then(problem_type) else { return Err(error) };
            if problem == BAD_NONCE {
                if round < NONCE_ROUNDS {
                    continue;
                }
                return Err(error);
            }
            let Some(account_file) = account_file else { return Err(self.refused(error)) };
            if !has_changed_account {
                if problem == NO_ACCOUNT {
                    account::set_aside(storage, &account_file)?;
                }
                if account::is_replaced(storage, &account_file)? {
                    has_changed_account = true;
                    continue;
                }
            }
            let problem = problem.to_owned();
            return Err(self.judge(&problem, error));
        }
    }

    /// Gives the order up unless the CA's problem may pass, and adds the fix if there is one.
    fn judge(&mut self, problem: &str, error: anyhow::Error) -> anyhow::Error {
        let reply = self.client.last_reply();
        // A failed challenge comes as a problem inside a successful reply.
        let is_final = reply.is_rejection() || reply.status.is_some_and(|status| status.is_success());
        let may_pass = self.state.is_issued || problem == RATE_LIMITED || !is_final;
        let error = if self.state.order.is_some() && may_pass { error } else { self.refused(error) };
        // This is how a CA answers a deactivated account (RFC 8555, section 7.3.6). Someone chose that, so no new
        // account is made unasked.
        if problem == UNAUTHORIZED && matches!(reply.status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) {
            let (account, state) = (self.settings.storage.account(), self.settings.storage.state(self.name));
            let (account, state) = (account.display(), state.display());
            return anyhow!("{error:#}: if the account is deactivated, remove {account} and {state} to get a new one");
        }
        error
    }

    fn refused(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.state.refuse_order();
        error
    }

    async fn complete(&mut self, account: &Account) -> Result<Contents> {
        let mut order = match self.resume_order(account).await? {
            Some(order) => order,
            None => self.place_order(account).await?,
        };
        let mut started = Instant::now();
        let mut has_answered = false;
        let mut pause = Duration::from_millis(250);
        loop {
            match order.state().status {
                OrderStatus::Pending if !has_answered => {
                    self.prove(&mut order).await?;
                    (has_answered, started) = (true, Instant::now());
                }
                OrderStatus::Ready => self.finalize(&mut order).await?,
                OrderStatus::Pending | OrderStatus::Processing => {}
                OrderStatus::Valid => return self.download(&mut order).await,
                OrderStatus::Invalid => {
                    let error = self.explain(account, &order).await;
                    return Err(self.refused(error));
                }
            }
            let asked = Duration::from_secs(self.client.last_reply().retry_at.saturating_sub(now()));
            if started.elapsed() + pause.max(asked) > ATTEMPT_TIME_LIMIT {
                bail!("the CA has not finished the order yet");
            }
            std::thread::sleep(pause.max(asked));
            pause = (pause * 2).min(Duration::from_secs(4));
            order.refresh().await?;
        }
    }

    /// Returns `None` if there is no order, or if it has lost its key, has been purged or is another account's.
    async fn resume_order(&mut self, account: &Account) -> Result<Option<Order>> {
        let Some(url) = self.state.order.clone() else { return Ok(None) };
        if self.stored_key()?.is_some() {
            match account.order(url).await {
                Ok(order) => return Ok(Some(order)),
                Err(error) if !self.is_about_request(&error) => return Err(error.into()),
                Err(_) => {}
            }
        }
        self.state.set_order(None);
        Ok(None)
    }

    async fn place_order(&mut self, account: &Account) -> Result<Order> {
        let key = Zeroizing::new(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem());
        storage::write(&self.settings.storage.pending_key(self.name), key.as_bytes())?;
        let identifiers = [Identifier::Dns(self.name.into())];
        let new = || match &self.settings.config.profile {
            Some(profile) => NewOrder::new(&identifiers).profile(profile),
            None => NewOrder::new(&identifiers),
        };
        let order = match self.replaces.clone() {
            Some(id) => match account.new_order(&new().replaces(id)).await {
                Err(error) if self.may_be_about_replaces(&error) => account.new_order(&new()).await,
                result => result,
            },
            None => account.new_order(&new()).await,
        }?;
        self.state.set_order(Some(order.url().into()));
        self.state.save(&self.settings.storage, self.name)?;
        Ok(order)
    }

    /// Says whether the CA has rejected what was asked, and not the nonce, the account or the rate of requests.
    fn is_about_request(&self, error: &Error) -> bool {
        let is_other = |problem| [BAD_NONCE, NO_ACCOUNT, RATE_LIMITED].contains(&problem);
        self.client.last_reply().is_rejection() && problem_type(error).is_some_and(|problem| !is_other(problem))
    }

    /// A CA may not know `replaces`, may ignore it, or may reject it for a certificate that is replaced already or
    /// is another account's (RFC 9773, section 5). It exempts an order from rate limits, so an outage does not drop it.
    fn may_be_about_replaces(&self, error: &Error) -> bool {
        match self.client.last_reply().status {
            _ if matches!(error, Error::Unsupported(_)) => true,
            Some(status) if status.is_success() => matches!(error, Error::Other(_)),
            Some(status) if status.is_server_error() => {
                self.state.failures >= FAILURES_WITH_REPLACES && status == StatusCode::INTERNAL_SERVER_ERROR
            }
            _ => self.is_about_request(error),
        }
    }

    /// Each refusal moves on to the next kind of challenge.
    fn challenge(&self) -> AcmeChallenge {
        let challenges = self.settings.challenges_of(self.name);
        challenges[self.state.refusals as usize % challenges.len()]
    }

    async fn prove(&mut self, order: &mut Order) -> Result<()> {
        let kind = match self.challenge() {
            AcmeChallenge::TlsAlpn => ChallengeType::TlsAlpn01,
            AcmeChallenge::Http => ChallengeType::Http01,
            AcmeChallenge::Dns => ChallengeType::Dns01,
        };
        let path = self.settings.storage.challenge(self.name);
        let mut authorizations = order.authorizations();
        let Some(mut authorization) = authorizations.next().await.transpose()? else { return Ok(()) };
        let is_waiting = authorization.challenges.iter().all(|it| it.status == ChallengeStatus::Pending);
        if authorization.status != AuthorizationStatus::Pending || !is_waiting {
            return Ok(());
        }
        let Some(mut challenge) = authorization.challenge(kind.clone()) else {
            return Err(self.refused(anyhow!("the CA does not offer the challenge {kind:?}")));
        };
        if kind != ChallengeType::Dns01 {
            storage::write(&path, challenge.key_authorization().as_str().as_bytes())?;
        } else if let Err(error) =
            (Record { settings: self.settings, name: self.name }).present(&challenge.key_authorization().dns_value())
        {
            // The command may not serve this name's zone, so another challenge gets its turn.
            let has_others = self.settings.challenges_of(self.name).len() > 1;
            return Err(if has_others { self.refused(error) } else { error });
        }
        Ok(challenge.set_ready().await?)
    }

    async fn finalize(&mut self, order: &mut Order) -> Result<()> {
        let key = rcgen::KeyPair::from_pem(str::from_utf8(&self.pending_key()?)?)?;
        let mut params = rcgen::CertificateParams::new([self.name.to_owned()])?;
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok(order.finalize_csr(params.serialize_request(&key)?.der()).await?)
    }

    async fn download(&mut self, order: &mut Order) -> Result<Contents> {
        self.state.is_issued = true;
        let chain = order.certificate().await?.context("the CA has sent no certificate")?;
        Ok([chain.as_bytes(), b"\n", &self.pending_key()?].concat().into())
    }

    /// Returns the order's key as PEM, or `None` if its file is missing or damaged.
    fn stored_key(&self) -> Result<Option<Contents>> {
        let is_whole = |pem: &Contents| str::from_utf8(pem).is_ok_and(|pem| rcgen::KeyPair::from_pem(pem).is_ok());
        Ok(storage::read(&self.settings.storage.pending_key(self.name))?.filter(is_whole))
    }

    fn pending_key(&self) -> Result<Contents> {
        let path = self.settings.storage.pending_key(self.name);
        self.stored_key()?.with_context(|| format!("{} is gone", path.display()))
    }

    /// The order is fetched anew, since the reason is in its authorization and the copy at hand is older.
    async fn explain(&self, account: &Account, order: &Order) -> anyhow::Error {
        let reason = async {
            let mut order = account.order(order.url().into()).await.ok()?;
            let overall = order.state().error.clone();
            let mut authorizations = order.authorizations();
            let authorization = authorizations.next().await.and_then(Result::ok);
            authorization.and_then(|it| it.challenges.iter().find_map(|challenge| challenge.error.clone())).or(overall)
        };
        let reason = reason.await.and_then(|problem| problem.detail).unwrap_or_else(|| "no reason is given".into());
        let place = match self.challenge() {
            AcmeChallenge::TlsAlpn => "port 443 reaches Ringbolt with nothing that ends TLS before it",
            AcmeChallenge::Http => "port 80 reaches the listener with redirect",
            AcmeChallenge::Dns => {
                return anyhow!(
                    "validation failed ({reason}): dns_command must return only when every name server has the record"
                );
            }
        };
        anyhow!("validation failed ({reason}): check that the name's A and AAAA records lead here, and that {place}")
    }
}

/// Returns `None` unless the error is a problem document of the CA's (RFC 8555, section 6.7).
fn problem_type(error: &Error) -> Option<&str> {
    let Error::Api(problem) = error else { return None };
    Some(problem.r#type.as_deref().unwrap_or_default())
}

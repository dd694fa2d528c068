//! Takes the order of one name from wherever it stands to its certificate. The caller holds the name's lock.
//!
//! The order's URL and key are stored before they are used, so a process that dies leaves an order to go on with.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::FutureExt;
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeStatus, ChallengeType, Error, ExternalAccountKey,
    Identifier, NewAccount, NewOrder, Order, OrderStatus,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::client::Client;
use super::settings::Settings;
use super::storage;
use crate::config::AcmeChallenge;
use crate::sys::clock::unix_seconds;
use crate::sys::disk::Contents;

/// An order that takes longer gives its thread to other names, and is taken up again later.
const ATTEMPT_TIME_LIMIT: Duration = Duration::from_secs(60);
/// `instant-acme` tries three nonces for a request, which a CA behind a balancer can all refuse.
const NONCE_ROUNDS: usize = 10;
const BAD_NONCE: &str = "urn:ietf:params:acme:error:badNonce";
const NO_ACCOUNT: &str = "urn:ietf:params:acme:error:accountDoesNotExist";

/// What is stored about one name. Times are in Unix seconds.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct State {
    /// The URL of the order that is under way.
    pub order: Option<String>,
    /// The attempts that have failed since the last certificate.
    pub failures: u32,
    /// How many of those the CA has refused, which count towards its limits.
    pub refusals: u32,
    pub retry_at: u64,
    pub last_error: Option<String>,
    /// The certificate that the next two fields are about, as RFC 9773 identifies it.
    pub certificate: Option<String>,
    pub suggested_renewal: Option<u64>,
    pub ask_again_at: u64,
}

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
        let mut round = 0;
        loop {
            let error = match self.complete().now_or_never().context("the ACME client is waiting for nothing")? {
                Ok(bundle) => return Ok(bundle),
                Err(error) => error,
            };
            let Some(Error::Api(problem)) = error.downcast_ref() else { return Err(error) };
            round += 1;
            match problem.r#type.as_deref() {
                Some(BAD_NONCE) if round < NONCE_ROUNDS => {}
                Some(BAD_NONCE) => return Err(error),
                Some(NO_ACCOUNT) if round == 1 => {
                    let path = self.settings.storage.account();
                    let _ = std::fs::rename(&path, path.with_added_extension("old"));
                    self.state.order = None;
                }
                _ => return Err(self.refused(error)),
            }
        }
    }

    fn refused(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.state.order = None;
        self.state.refusals += 1;
        error
    }

    async fn complete(&mut self) -> Result<Contents> {
        let account = self.account().await?;
        let mut order = self.order(&account).await?;
        let started = Instant::now();
        let mut has_answered = false;
        let mut pause = Duration::from_millis(250);
        loop {
            match order.state().status {
                OrderStatus::Pending if !has_answered => {
                    self.prove(&mut order).await?;
                    has_answered = true;
                }
                OrderStatus::Ready => self.finalize(&mut order).await?,
                OrderStatus::Pending | OrderStatus::Processing => {}
                OrderStatus::Valid => return self.download(&mut order).await,
                OrderStatus::Invalid => {
                    let error = self.explain(&account, &order).await;
                    return Err(self.refused(error));
                }
            }
            let asked = Duration::from_secs(self.client.retry_at().saturating_sub(unix_seconds(SystemTime::now())));
            if started.elapsed() + pause.max(asked) > ATTEMPT_TIME_LIMIT {
                bail!("the CA has not finished the order yet");
            }
            std::thread::sleep(pause.max(asked));
            pause = (pause * 2).min(Duration::from_secs(4));
            order.refresh().await?;
        }
    }

    async fn account(&self) -> Result<Account> {
        let Settings { config, storage, external_key, .. } = self.settings;
        let builder = Account::builder_with_http(Box::new(self.client.clone()));
        let path = storage.account();
        let lock = storage.lock_account()?;
        if let Some(bytes) = storage::read(&path)? {
            drop(lock);
            let credentials = serde_json::from_slice(&bytes)
                .map_err(|_| anyhow!("{} is damaged: restore or remove it", path.display()))?;
            return Ok(builder.from_credentials(credentials).await?);
        }
        let contact = config.email.as_ref().map(|email| format!("mailto:{email}"));
        let contact = contact.as_deref();
        let new =
            NewAccount { contact: contact.as_slice(), terms_of_service_agreed: true, only_return_existing: false };
        let external = config.external_account.as_ref().zip(external_key.as_ref());
        let external = external.map(|(account, key)| ExternalAccountKey::new(account.key_id.clone(), key));
        let created = builder.create(&new, config.directory.0.clone(), external.as_ref()).await;
        let (account, credentials) = created.context("cannot register an account")?;
        storage::write_json(&path, &credentials)?;
        Ok(account)
    }

    async fn order(&mut self, account: &Account) -> Result<Order> {
        if let Some(url) = &self.state.order {
            return Ok(account.order(url.clone()).await?);
        }
        let key = Zeroizing::new(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem());
        storage::write(&self.settings.storage.pending_key(self.name), key.as_bytes())?;
        let identifiers = [Identifier::Dns(self.name.into())];
        let mut new = NewOrder::new(&identifiers);
        if let Some(profile) = &self.settings.config.profile {
            new = new.profile(profile);
        }
        if let Some(id) = &self.replaces {
            new = new.replaces(id.clone());
        }
        let order = account.new_order(&new).await?;
        self.state.order = Some(order.url().into());
        storage::write_json(&self.settings.storage.state(self.name), self.state)?;
        Ok(order)
    }

    /// Each refusal moves on to the next kind of challenge.
    fn challenge(&self) -> AcmeChallenge {
        self.settings.challenges[self.state.refusals as usize % self.settings.challenges.len()]
    }

    async fn prove(&mut self, order: &mut Order) -> Result<()> {
        let kind = match self.challenge() {
            AcmeChallenge::TlsAlpn => ChallengeType::TlsAlpn01,
            AcmeChallenge::Http => ChallengeType::Http01,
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
        storage::write(&path, challenge.key_authorization().as_str().as_bytes())?;
        Ok(challenge.set_ready().await?)
    }

    async fn finalize(&mut self, order: &mut Order) -> Result<()> {
        let key = rcgen::KeyPair::from_pem(str::from_utf8(&self.pending_key()?)?)?;
        let mut params = rcgen::CertificateParams::new([self.name.to_owned()])?;
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok(order.finalize_csr(params.serialize_request(&key)?.der()).await?)
    }

    async fn download(&mut self, order: &mut Order) -> Result<Contents> {
        let chain = order.certificate().await?.context("the CA has sent no certificate")?;
        Ok([chain.as_bytes(), b"\n", &self.pending_key()?].concat().into())
    }

    fn pending_key(&mut self) -> Result<Contents> {
        let path = self.settings.storage.pending_key(self.name);
        storage::read(&path)?.ok_or_else(|| self.refused(anyhow!("{} is gone", path.display())))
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
        };
        anyhow!("validation failed ({reason}): check that the name's A and AAAA records lead here, and that {place}")
    }
}

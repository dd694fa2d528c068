//! Opens or registers the one account that all names of a CA share. Its file changes only under the account's lock.

use anyhow::{Context, Result, anyhow};
use instant_acme::{Account, ExternalAccountKey, NewAccount};

use super::client::Client;
use super::settings::Settings;
use super::storage::{self, Storage};
use crate::sys::disk::Contents;

/// Returns the account, and the contents of its file.
pub async fn open(settings: &Settings, client: &Client) -> Result<(Account, Contents)> {
    let Settings { config, storage, external_key, .. } = settings;
    let builder = Account::builder_with_http(Box::new(client.clone()));
    let path = storage.account();
    let lock = storage.lock_account()?;
    if let Some(file) = storage::read(&path)? {
        drop(lock);
        let credentials = serde_json::from_slice(&file)
            .map_err(|_| anyhow!("{} is damaged: restore or remove it", path.display()))?;
        return Ok((builder.from_credentials(credentials).await?, file));
    }
    let contact = config.email.as_ref().map(|email| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let new = NewAccount { contact: contact.as_slice(), terms_of_service_agreed: true, only_return_existing: false };
    let external = config.external_account.as_ref().zip(external_key.as_ref());
    let external = external.map(|(account, key)| ExternalAccountKey::new(account.key_id.clone(), key));
    let created = builder.create(&new, config.directory.0.clone(), external.as_ref()).await;
    let (account, credentials) = created.context("cannot register an account")?;
    let file = Contents::from(serde_json::to_vec_pretty(&credentials)?);
    storage::write(&path, &file)?;
    Ok((account, file))
}

/// Says whether the account that [`open`] returned with `file` is no longer the stored one.
pub fn is_replaced(storage: &Storage, file: &Contents) -> Result<bool> {
    Ok(storage::read(&storage.account())?.as_ref() != Some(file))
}

/// Sets aside an account that the CA has lost. Every name finds that out, and only the first may act on it.
pub fn set_aside(storage: &Storage, file: &Contents) -> Result<()> {
    let _lock = storage.lock_account()?;
    if !is_replaced(storage, file)? {
        let path = storage.account();
        let aside = path.with_added_extension("old");
        std::fs::rename(&path, &aside).with_context(|| format!("cannot write {}", aside.display()))?;
        log::warn!("ACME: the CA does not know the account, so a new one replaces it; it is now {}", aside.display());
    }
    Ok(())
}

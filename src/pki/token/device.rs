//! Loads PKCS#11 modules, finds tokens and pools their sessions. Any call may hang, so no lock that two tokens share is
//! held during one.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, anyhow, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error, RvError};
use cryptoki::mechanism::MechanismType;
use cryptoki::session::{Session, UserType};
use cryptoki::slot::{Slot, TokenInfo};
use cryptoki::types::AuthPin;

use super::uri::TokenUri;

/// Modules and tokens live as long as the process, because unloading a module during a call would crash it.
static MODULES: Mutex<BTreeMap<PathBuf, Arc<Mutex<Option<Pkcs11>>>>> = Mutex::new(BTreeMap::new());
static TOKENS: Mutex<BTreeMap<(PathBuf, Identity), Arc<Token>>> = Mutex::new(BTreeMap::new());

/// A token is identified by its label and serial number, because it can reappear in another slot.
type Identity = (String, String);

/// One PKCS#11 token, with its pool of sessions.
pub struct Token {
    pub id: u64,
    module: Pkcs11,
    identity: Identity,
    slot: Mutex<Slot>,
    /// All keys of a token share its idle sessions, because tokens limit how many are open.
    idle: Mutex<Vec<Lease>>,
    /// The epoch increases whenever sessions and object handles may have been lost.
    epoch: AtomicU64,
    pins: Mutex<Pins>,
}

/// The SHA-256 digests of the PINs that have been tried.
#[derive(Default)]
struct Pins {
    accepted: Vec<u8>,
    /// These PINs are never tried again, because a few more failures would lock the token.
    refused: Vec<Vec<u8>>,
}

/// A session taken from the pool, with the epoch in which it was opened.
pub struct Lease {
    pub session: Session,
    pub epoch: u64,
}

impl Token {
    pub fn find(uri: &TokenUri) -> anyhow::Result<Arc<Self>> {
        // The dynamic linker resolves a bare file name, so that no module is loaded from the working folder.
        let has_folder = uri.module.components().count() > 1;
        let path = uri.module.canonicalize().ok().filter(|_| has_folder).unwrap_or_else(|| uri.module.clone());
        let module = load(&path)?;
        let present = tokens(&module)?;
        let labels = present.iter().map(|(_, info)| format!("{:?}", info.label())).collect::<Vec<_>>().join(", ");
        let is_in_use = |(slot, info): &&(Slot, TokenInfo)| {
            uri.token.iter().all(|(name, value)| has_attribute(&module, *slot, info, name, value))
        };
        let (slot, info) = match present.iter().filter(is_in_use).collect::<Vec<_>>()[..] {
            [only] => only,
            [] if present.is_empty() => {
                bail!("{} sees no token: check the device and this user's rights", path.display())
            }
            [] => bail!("no PKCS#11 token matches the URI: set token= to one of {labels}"),
            _ => bail!("several PKCS#11 tokens match the URI: add serial=, or set token= to one of {labels}"),
        };
        let key = (path, identity(info));
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(&key);
        let mut cached = lock(&TOKENS);
        let token = cached.entry(key).or_insert_with(|| {
            Arc::new(Self {
                id,
                module,
                identity: identity(info),
                slot: Mutex::new(*slot),
                idle: Mutex::default(),
                epoch: AtomicU64::new(0),
                pins: Mutex::default(),
            })
        });
        Ok(token.clone())
    }

    pub fn label(&self) -> &str {
        &self.identity.0
    }

    pub fn mechanisms(&self) -> anyhow::Result<Vec<MechanismType>> {
        self.module.get_mechanism_list(self.slot()).map_err(concise_error)
    }

    /// Gives an idle session or a new one. Logging in holds for all of a token's sessions.
    pub fn lease(&self) -> anyhow::Result<Lease> {
        let idle = lock(&self.idle).pop();
        let epoch = self.epoch.load(Ordering::Acquire);
        idle.map_or_else(
            || Ok(Lease { session: self.module.open_ro_session(self.slot()).map_err(concise_error)?, epoch }),
            Ok,
        )
    }

    pub fn release(&self, lease: Lease) {
        if lease.epoch == self.epoch.load(Ordering::Acquire) {
            lock(&self.idle).push(lease);
        }
    }

    pub fn log_in(&self, session: &Session, pin: &str) -> anyhow::Result<()> {
        const WRONG: &str = "the PIN is wrong: correct it (this one is not tried again before a restart)";
        let fingerprint = digest(&SHA256, pin.as_bytes()).as_ref().to_vec();
        let mut pins = lock(&self.pins);
        ensure!(!pins.refused.contains(&fingerprint), WRONG);
        match session.login(UserType::User, Some(&AuthPin::from(pin))) {
            Ok(()) => {
                pins.accepted = fingerprint;
                Ok(())
            }
            Err(Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {
                if pins.accepted != fingerprint {
                    let label = self.label();
                    log::warn!(
                        "PKCS#11 token {label:?} is logged in with another PIN: try this one with `ringbolt check`"
                    );
                }
                Ok(())
            }
            Err(Error::Pkcs11(RvError::PinIncorrect | RvError::PinInvalid | RvError::PinLenRange, _)) => {
                pins.refused.push(fingerprint);
                bail!(WRONG)
            }
            Err(Error::Pkcs11(RvError::PinLocked, _)) => bail!("the PIN is locked: have the security officer reset it"),
            Err(error) => Err(concise_error(error)),
        }
    }

    /// Forgets all sessions and handles, and looks for the token afresh.
    pub fn reconnect(&self) -> anyhow::Result<()> {
        self.epoch.fetch_add(1, Ordering::AcqRel);
        // The sessions are closed after the lock is released, because closing can block.
        let stale = std::mem::take(&mut *lock(&self.idle));
        drop(stale);
        // The last known slot is tried first, because listing the others can block on another token.
        if self.module.get_token_info(self.slot()).is_ok_and(|info| identity(&info) == self.identity) {
            return Ok(());
        }
        let found = tokens(&self.module)?.into_iter().find(|(_, info)| identity(info) == self.identity);
        *lock(&self.slot) = found.context("it is gone: check the device")?.0;
        Ok(())
    }

    fn slot(&self) -> Slot {
        *lock(&self.slot)
    }
}

fn load(path: &Path) -> anyhow::Result<Pkcs11> {
    let entry = lock(&MODULES).entry(path.to_owned()).or_default().clone();
    let mut loaded = lock(&entry);
    if let Some(module) = &*loaded {
        return Ok(module.clone());
    }
    let module = Pkcs11::new(path).map_err(concise_error).and_then(|module| initialize(&module).map(|()| module));
    let context =
        || format!("cannot load the PKCS#11 module {}: check module-path and the module's settings", path.display());
    Ok(loaded.insert(module.with_context(context)?).clone())
}

fn initialize(module: &Pkcs11) -> anyhow::Result<()> {
    match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
        Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => Ok(()),
        other => other.map_err(concise_error),
    }
}

fn tokens(module: &Pkcs11) -> anyhow::Result<Vec<(Slot, TokenInfo)>> {
    let slots = match module.get_slots_with_token() {
        // A module that talks to a daemon returns this error after the daemon restarts.
        Err(Error::Pkcs11(RvError::CryptokiNotInitialized, _)) => {
            initialize(module)?;
            module.get_slots_with_token()
        }
        other => other,
    };
    let described =
        slots.map_err(concise_error)?.into_iter().filter_map(|slot| Some((slot, module.get_token_info(slot).ok()?)));
    Ok(described.filter(|(_, info)| info.token_initialized()).collect())
}

fn identity(info: &TokenInfo) -> Identity {
    (info.label().to_owned(), info.serial_number().to_owned())
}

fn has_attribute(module: &Pkcs11, slot: Slot, token: &TokenInfo, name: &str, value: &str) -> bool {
    match name {
        "token" => token.label() == value,
        "manufacturer" => token.manufacturer_id() == value,
        "model" => token.model() == value,
        "serial" => token.serial_number() == value,
        "slot-id" => value.parse() == Ok(slot.id()),
        "slot-description" => module.get_slot_info(slot).is_ok_and(|slot| slot.slot_description() == value),
        "slot-manufacturer" => module.get_slot_info(slot).is_ok_and(|slot| slot.manufacturer_id() == value),
        "library-manufacturer" => module.get_library_info().is_ok_and(|store| store.manufacturer_id() == value),
        "library-description" => module.get_library_info().is_ok_and(|store| store.library_description() == value),
        "library-version" => module.get_library_info().is_ok_and(|store| {
            let (major, minor) = value.split_once('.').unwrap_or((value, "0"));
            let version = store.library_version();
            (major.parse(), minor.parse()) == (Ok(version.major()), Ok(version.minor()))
        }),
        _ => false,
    }
}

/// Shortens an error to its function and code, because cryptoki's message is a paragraph from the standard.
pub fn concise_error(error: Error) -> anyhow::Error {
    match error {
        Error::Pkcs11(code, function) => anyhow!("C_{function:?} failed with {code:?}"),
        other => anyhow!("{other}"),
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

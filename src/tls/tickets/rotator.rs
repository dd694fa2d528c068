//! Decides which ticket keys exist at a given time. It reads no clock and no file: the caller supplies both.

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

use super::file::FileKeys;
use super::key_set::KeySet;
use crate::config::Sessions;

#[derive(Default)]
pub struct Rotator {
    /// The generated keys are ordered newest first.
    random: Vec<RandomKey>,
    file: Option<FileKeys>,
}

/// A generated master key. It is part of the upgrade message, so its fields keep their names. Times are Unix seconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct RandomKey {
    /// Boxed, because a list of keys that grows or shifts would leave unwiped copies.
    secret: Box<[u8; 32]>,
    created: u64,
    retired: Option<u64>,
}

impl Drop for RandomKey {
    fn drop(&mut self) {
        self.secret.zeroize();
    }
}

impl Rotator {
    pub fn inherit(random: Vec<RandomKey>) -> Self {
        Self { random, file: None }
    }

    pub fn export_keys(&self) -> Vec<RandomKey> {
        self.random.clone()
    }

    /// Keys that have left the file stop working at once: that is how a stolen one is revoked.
    pub fn use_file(&mut self, file: Option<FileKeys>) {
        self.file = file;
    }

    /// Returns whether `current` differs from what [`Self::keys`] would return.
    pub fn is_due(&self, current: &KeySet, settings: &Sessions, now: u64) -> bool {
        let in_period = (current.since..current.since + settings.rotate.as_secs()).contains(&now);
        !in_period || self.random.iter().any(|key| key.is_expired(settings, now))
    }

    /// Generates, retires and wipes keys according to `now`, and returns those in use.
    pub fn keys(&mut self, settings: &Sessions, now: u64) -> KeySet {
        let rotate = settings.rotate.as_secs();
        if let Some(newest) = self.random.first_mut()
            && (self.file.is_some() || !(newest.created..newest.created + rotate).contains(&now))
        {
            newest.retired.get_or_insert(now);
        }
        self.random.retain(|key| !key.is_expired(settings, now));
        if self.file.is_none() && self.random.first().is_none_or(|newest| newest.retired.is_some()) {
            let mut key = RandomKey { secret: Box::default(), created: now, retired: None };
            aws_lc_rs::rand::fill(&mut *key.secret).expect("the system has random numbers");
            self.random.insert(0, key);
        }
        let since = if self.file.is_some() { now - now % rotate } else { self.random[0].created };
        let from_file = self.file.iter().flat_map(FileKeys::in_use);
        let secrets = from_file.chain(self.random.iter().map(|key| key.secret.as_slice()));
        KeySet::new(secrets, since, rotate + settings.lifetime.as_secs())
    }
}

impl RandomKey {
    fn is_expired(&self, settings: &Sessions, now: u64) -> bool {
        self.retired.is_some_and(|retired| now > retired + settings.lifetime.as_secs())
    }
}

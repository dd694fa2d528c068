//! Defines the settings of one measurement, as the experiment file names them. Other modules assume that
//! `Settings::check` has passed.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::config::{Group, Version};
use crate::lab::load::{self, CipherChoice, HttpVersion, Offer, Resume, Size, Trust};

/// A measurement waits for its last download, which takes a second at this rate.
const MIN_BULK_RATE: Size = Size(16 << 20);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub method: Method,
    pub duration: Time,
    pub warmup: Time,
    pub timeout: Time,
    pub rate: Option<f64>,
    /// The load sets the rate as a multiple of what a closed loop reaches.
    pub load: Option<f64>,
    pub clients: Option<NonZeroUsize>,
    /// The servers of a row stay up together, and take turns at short bursts. This and `bulk_rate` are written only if they
    /// are set, so that stored samples still match their settings.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paired: bool,

    pub size: Size,
    pub upload: Size,
    pub keep_alive: bool,
    pub http: HttpVersion,
    pub streams: NonZeroUsize,
    pub per_session: NonZeroU64,
    pub resume: Resume,
    pub tls: String,
    pub cipher: String,
    /// Commas separate the names in this list and the next.
    pub group: String,
    pub key_shares: String,
    pub hold: usize,
    pub stall: usize,
    /// This many large downloads run beside the measured requests.
    pub bulk: usize,
    /// Together they are held to this many bytes a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bulk_rate: Option<Size>,

    pub target: Workload,
    pub mode: Mode,
    pub key: KeyType,
    pub certificates: NonZeroUsize,
    pub shards: NonZeroUsize,
    /// The server gets this many CPUs, or one for each shard by default.
    pub cpus: Option<NonZeroUsize>,
    pub placement: Placement,
    pub large_buffers: bool,
    /// This table is merged into Ringbolt's configuration.
    pub ringbolt: toml::Table,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            method: Method::Closed,
            duration: Time(Duration::from_secs(3)),
            warmup: Time(Duration::from_millis(200)),
            timeout: Time(Duration::from_secs(5)),
            rate: None,
            load: None,
            clients: None,
            paired: false,
            size: Size(1024),
            upload: Size(0),
            keep_alive: false,
            http: HttpVersion::Http1,
            streams: NonZeroUsize::MIN,
            per_session: NonZeroU64::MIN,
            resume: Resume::Tickets,
            tls: "1.3".into(),
            cipher: "aes128".into(),
            group: "X25519".into(),
            key_shares: String::new(),
            hold: 0,
            stall: 0,
            bulk: 0,
            bulk_rate: None,
            target: Workload::Relay,
            mode: Mode::Relay,
            key: KeyType::P256,
            certificates: NonZeroUsize::MIN,
            shards: NonZeroUsize::MIN,
            cpus: None,
            placement: Placement::Split,
            large_buffers: false,
            ringbolt: toml::Table::new(),
        }
    }
}

impl Settings {
    pub fn check(&self) -> anyhow::Result<()> {
        let paces = [self.rate, self.load].into_iter().flatten().collect::<Vec<_>>();
        match self.method {
            Method::Open => ensure!(paces.len() == 1, "method \"open\" needs either `rate` or `load`"),
            _ => ensure!(paces.is_empty(), "`rate` and `load` need method = \"open\""),
        }
        ensure!(paces.iter().all(|pace| *pace > 0.0 && *pace <= 1e9), "`rate` and `load` must be above zero");
        ensure!(self.method != Method::Memory || self.held() > 0, "method \"memory\" needs `hold` or `stall`");
        ensure!(
            self.bulk == 0 || matches!(self.method, Method::Closed | Method::Open),
            "`bulk` needs method \"closed\" or \"open\""
        );
        ensure!(!self.duration.0.is_zero() && !self.timeout.0.is_zero(), "`duration` and `timeout` must be above zero");
        ensure!(self.resume != Resume::Ids || self.tls.parse() == Ok(Version::Tls12), "session ids need tls = \"1.2\"");
        ensure!(self.bulk_rate.is_none() || self.bulk > 0, "`bulk_rate` needs `bulk`");
        ensure!(
            self.bulk_rate.is_none_or(|rate| rate.0 >= MIN_BULK_RATE.0),
            "`bulk_rate` must be at least {MIN_BULK_RATE}"
        );
        ensure!(
            !self.paired || (matches!(self.method, Method::Closed | Method::Open) && self.held() == 0),
            "`paired` needs method \"closed\" or \"open\", without `hold` or `stall`"
        );
        if self.http == HttpVersion::Http3 {
            ensure!(self.tls.parse() == Ok(Version::Tls13), "http = \"3\" needs tls = \"1.3\"");
            ensure!(self.per_session.get() == 1, "http = \"3\" resumes no session: remove `per_session`");
        }
        let has_streams = matches!(self.http, HttpVersion::Http2 | HttpVersion::Http3);
        ensure!(!has_streams || self.mode == Mode::Http, "http = \"2\" needs mode = \"http\", and so does \"3\"");
        ensure!(
            self.streams.get() == 1 || (has_streams && self.keep_alive),
            "`streams` needs http = \"2\" or \"3\", and `keep_alive`"
        );
        ensure!(self.streams.get() <= load::MAX_STREAMS, "`streams` can be at most {}", load::MAX_STREAMS);
        ensure!(self.upload.0 <= load::MAX_UPLOAD.0, "`upload` can be at most {}", load::MAX_UPLOAD);
        ensure!(
            self.upload.0 == 0 || self.target == Workload::Relay,
            "`upload` needs a backend: remove target = \"files\""
        );
        self.offer("localhost").map(drop)
    }

    /// Every server gets this same offer, so none can win by choosing a cheaper cipher.
    pub fn offer(&self, host: &str) -> anyhow::Result<(rustls::ClientConfig, rustls::pki_types::ServerName<'static>)> {
        let version: Version = self.tls.parse().map_err(|error| anyhow!("`tls`: {error}"))?;
        let ciphers: CipherChoice = self.cipher.parse().map_err(|error| anyhow!("`cipher`: {error}"))?;
        let mut groups: Vec<Group> = parse_groups("group", &self.group)?;
        let key_shares =
            if self.key_shares.is_empty() { Vec::new() } else { parse_groups("key_shares", &self.key_shares)? };
        // In TLS 1.2 the certificate's curve must be offered too (RFC 8422, section 5.3).
        if version == Version::Tls12 && self.key == KeyType::P256 && !groups.contains(&Group::P256) {
            groups.push(Group::P256);
        }
        Offer {
            versions: &[version],
            ciphers: &ciphers.0,
            groups: &groups,
            key_shares: &key_shares,
            trust: Trust::Anyone,
        }
        .to(host)
    }

    pub fn held(&self) -> usize {
        self.hold.saturating_add(self.stall)
    }

    pub fn clients(&self) -> usize {
        let is_open = matches!(self.method, Method::Open | Method::Ramp);
        self.clients.map_or(if is_open { load::OPEN_CLIENTS } else { load::CLOSED_CLIENTS }, NonZeroUsize::get)
    }

    /// Shortens the run to the minimum that shows that it works.
    pub fn shrink(&mut self) {
        self.duration.0 = self.duration.0.min(Duration::from_millis(150));
        self.warmup.0 = self.warmup.0.min(Duration::from_millis(50));
        self.hold = self.hold.div_ceil(50);
        self.stall = self.stall.div_ceil(50);
        self.certificates = NonZeroUsize::new(self.certificates.get().div_ceil(50)).unwrap_or(NonZeroUsize::MIN);
    }

    /// Lowers the numbers of connections to what `descriptors` allow, and says so if that is fewer than were set.
    pub fn fit(&mut self, descriptors: u64) -> Option<String> {
        // Servers keep some descriptors for themselves, and a relayed connection takes two.
        let limit = ((descriptors / 10 * 9).min(descriptors.saturating_sub(400))
            / if self.target == Workload::Relay { 2 } else { 1 }) as usize;
        let wanted = self.held();
        self.hold = self.hold.min(limit);
        self.stall = self.stall.min(limit - self.hold);
        let spare = (limit - self.held()).max(2 * load::CLOSED_CLIENTS);
        let too_many = self.clients.filter(|clients| clients.get() > spare);
        if self.clients() > spare {
            self.clients = NonZeroUsize::new(spare);
        }
        let held = self.held();
        let lowered = (held < wanted).then(|| format!("held {held} connections: {wanted}"));
        let lowered = lowered.or(too_many.map(|clients| format!("used {spare} clients: {clients}")));
        lowered.map(|lowered| format!("{lowered} do not fit in {descriptors} descriptors"))
    }
}

fn parse_groups(key: &str, list: &str) -> anyhow::Result<Vec<Group>> {
    list.split(',').map(|name| name.trim().parse().map_err(|error| anyhow!("`{key}`: {error}"))).collect()
}

/// The mode says whether a server passes bytes on, or reads each request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Relay,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Closed,
    Open,
    Ramp,
    Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    Relay,
    Files,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    P256,
    Rsa2048,
    Rsa4096,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    /// The server has CPUs of its own; clients and backend have the rest.
    Split,
    /// Everything shares the server's CPUs under `SCHED_BATCH`. Each process then finds queued work when it is
    /// scheduled, as on a busy node, and the server's CPU time includes no wake-up of another CPU.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = String::deserialize(deserializer).ok().and_then(|text| humantime::parse_duration(&text).ok());
        let time = parsed.filter(|time| time.as_secs() <= 86_400).map(Self);
        time.ok_or_else(|| de::Error::custom("expected a time of up to a day, in quotes, such as \"500ms\" or \"3s\""))
    }
}

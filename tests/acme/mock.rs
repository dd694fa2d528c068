//! A small ACME server whose clock and faults a test sets. It checks no signature and validates no name.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::support::{Folder, eventually};

pub const HOUR: i64 = 3600;
pub const DAY: i64 = 24 * HOUR;

pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

pub struct MockCa {
    /// This holds the storage.
    pub folder: Folder,
    pub base: String,
    state: Arc<Mutex<State>>,
}

/// What a test sets, and what the CA has seen.
#[derive(Default)]
pub struct State {
    /// How many seconds the CA's clock is ahead of this machine's.
    pub clock_offset: i64,
    pub omits_date: bool,
    /// How many seconds before its issuance a certificate becomes valid.
    pub backdating: i64,
    pub lifetime: i64,
    /// With a window, the directory offers renewal information. The window is about the first certificate.
    pub window: Option<[String; 2]>,
    pub ignores_replaces: bool,
    /// These answer the next requests for a resource.
    pub faults: HashMap<&'static str, VecDeque<Reply>>,
    pub accounts: usize,
    /// The accounts up to this number are unknown.
    pub lost_accounts: usize,
    pub deactivated_accounts: usize,
    /// This many requests of a lost account are held until all have come. Then one is answered, and the others after
    /// a new account has placed an order.
    pub held_requests: usize,
    requests_of_lost_accounts: usize,
    /// The payload of each request for an order, whatever its answer was.
    pub order_requests: Vec<Value>,
    pub asked_about: Vec<String>,
    pub issued: Vec<CertificateDer<'static>>,
    orders: Vec<Order>,
}

struct Order {
    account: usize,
    request: Value,
    chain: Option<String>,
}

#[derive(Clone)]
pub struct Reply {
    status: u16,
    fields: String,
    body: String,
}

impl Reply {
    fn new(status: u16, body: impl ToString) -> Self {
        Self { status, fields: String::new(), body: body.to_string() }
    }

    pub fn problem(status: u16, kind: &str) -> Self {
        Self::new(status, json!({ "type": format!("urn:ietf:params:acme:error:{kind}"), "detail": "as the test asks" }))
    }

    pub fn processing(base: &str) -> Self {
        Self::new(
            200,
            json!({ "status": "processing", "authorizations": [], "finalize": format!("{base}/finalize/0") }),
        )
    }

    pub fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.fields += &format!("{name}: {value}\r\n");
        self
    }
}

impl MockCa {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let base = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { lifetime: 90 * DAY, ..State::default() }));
        let ca = Self { folder: Folder::new(), base: base.clone(), state: state.clone() };
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (state, base) = (state.clone(), base.clone());
                std::thread::spawn(move || serve(&socket, &state, &base));
            }
        });
        ca
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, resource: &'static str, reply: Reply) {
        self.state().faults.entry(resource).or_default().push_back(reply);
    }

    /// Returns the `[acme]` table for this CA, with the storage of `owner`.
    pub fn table_with_storage_of(&self, owner: &Self) -> String {
        let storage = owner.folder.path("storage");
        format!(
            "[acme]\naccept_terms = true\ndirectory = '{}/dir'\nca = 'site.pem'\nstorage = {storage:?}\n",
            self.base
        )
    }

    pub fn table(&self) -> String {
        self.table_with_storage_of(self)
    }

    pub fn stored(&self, file: &str) -> PathBuf {
        stored(&self.folder, file)
    }
}

/// Returns the path of a file of the one account whose storage is in `folder`.
pub fn stored(folder: &Folder, file: &str) -> PathBuf {
    std::fs::read_dir(folder.path("storage/v1")).unwrap().next().unwrap().unwrap().path().join(file)
}

fn serve(mut socket: &TcpStream, state: &Mutex<State>, base: &str) -> Option<()> {
    let mut reader = BufReader::new(socket);
    let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let signed: Value = serde_json::from_slice(&body).unwrap_or_default();
    let part = |name: &str| serde_json::from_slice::<Value>(&decode(&signed[name])).unwrap_or_default();
    let account = part("protected")["kid"].as_str().map(|url| url.rsplit('/').next().unwrap().parse().unwrap());
    let path = head.first()?.split(' ').nth(1)?;

    let lock = || state.lock().unwrap();
    let reply = if account.is_some_and(|account: usize| account <= lock().lost_accounts) {
        hold(state);
        Reply::problem(400, "accountDoesNotExist")
    } else {
        lock().answer(base, &path[1..], account.unwrap_or(0), part("payload"))
    };
    let mut reply = reply.with("Replay-Nonce", "bm9uY2U").with("Connection", "close");
    if !lock().omits_date {
        reply = reply.with("Date", httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(lock().now() as u64)));
    }
    let Reply { status, fields, body } = reply;
    write!(socket, "HTTP/1.1 {status} X\r\n{fields}Content-Length: {}\r\n\r\n{body}", body.len()).ok()
}

fn hold(state: &Mutex<State>) {
    let lock = || state.lock().unwrap();
    let mut own = lock();
    own.requests_of_lost_accounts += 1;
    let (is_first, wanted, lost) = (own.requests_of_lost_accounts == 1, own.held_requests, own.lost_accounts);
    drop(own);
    assert!(eventually(|| lock().requests_of_lost_accounts >= wanted));
    assert!(is_first || eventually(|| lock().orders.iter().any(|order| order.account > lost)));
}

fn decode(text: &Value) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text.as_str().unwrap_or_default()).unwrap()
}

impl State {
    fn now(&self) -> i64 {
        now() + self.clock_offset
    }

    fn answer(&mut self, base: &str, path: &str, account: usize, mut payload: Value) -> Reply {
        let (resource, id) = path.split_once('/').unwrap_or((path, ""));
        match resource {
            "new-order" => self.order_requests.push(payload.clone()),
            "renewal" => self.asked_about.push(id.into()),
            _ => {}
        }
        if let Some(fault) = self.faults.get_mut(resource).and_then(VecDeque::pop_front) {
            return fault;
        }
        if (1..=self.deactivated_accounts).contains(&account) {
            return Reply::problem(401, "unauthorized");
        }
        match resource {
            "dir" => Reply::new(
                200,
                json!({
                    "newNonce": format!("{base}/nonce"),
                    "newAccount": format!("{base}/new-account"),
                    "newOrder": format!("{base}/new-order"),
                    "renewalInfo": self.window.as_ref().map(|_| format!("{base}/renewal")),
                }),
            ),
            "nonce" => Reply::new(200, ""),
            "new-account" => {
                self.accounts += 1;
                Reply::new(201, "{}").with("Location", format!("{base}/account/{}", self.accounts))
            }
            "renewal" => match &self.window {
                Some([start, end]) if self.issued.len() == 1 => {
                    let window = json!({ "start": start, "end": end });
                    Reply::new(200, json!({ "suggestedWindow": window, "explanationURL": "https://ca.test/why" }))
                }
                _ => Reply::problem(404, "malformed"),
            },
            "new-order" => {
                if self.ignores_replaces {
                    payload["replaces"].take();
                }
                self.orders.push(Order { account, request: payload, chain: None });
                let index = self.orders.len() - 1;
                Reply::new(201, self.describe(base, index)).with("Location", format!("{base}/order/{index}"))
            }
            _ => {
                let index: usize = id.parse().unwrap();
                if self.orders[index].account != account {
                    return Reply::problem(403, "unauthorized");
                }
                if resource == "finalize" {
                    self.issue(index, &decode(&payload["csr"]));
                }
                match &self.orders[index].chain {
                    Some(chain) if resource == "certificate" => Reply::new(200, chain),
                    _ => Reply::new(200, self.describe(base, index)),
                }
            }
        }
    }

    fn describe(&self, base: &str, index: usize) -> Value {
        let Order { request, chain, .. } = &self.orders[index];
        json!({
            "status": if chain.is_some() { "valid" } else { "ready" },
            "authorizations": [],
            "finalize": format!("{base}/finalize/{index}"),
            "certificate": chain.as_ref().map(|_| format!("{base}/certificate/{index}")),
            "replaces": request["replaces"],
        })
    }

    fn issue(&mut self, index: usize, request: &[u8]) {
        let request = X509CertificationRequest::from_der(request).unwrap().1;
        let key = PublicKey(request.certification_request_info.subject_pki.subject_public_key.data.to_vec());
        let name = self.orders[index].request["identifiers"][0]["value"].as_str().unwrap();
        let mut params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
        let start = self.now() - self.backdating;
        let time = |seconds: i64| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds as u64);
        (params.not_before, params.not_after) = (time(start), time(start + self.lifetime));
        params.use_authority_key_identifier_extension = true;
        let mut issuer = rcgen::CertificateParams::default();
        issuer.distinguished_name.push(rcgen::DnType::CommonName, "Mock CA");
        let issuer = rcgen::Issuer::new(issuer, rcgen::KeyPair::generate().unwrap());
        let certificate = params.signed_by(&key, &issuer).unwrap();
        self.issued.push(certificate.der().clone());
        self.orders[index].chain = Some(certificate.pem());
    }
}

struct PublicKey(Vec<u8>);

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

//! One entry for each of our parsers. Beyond not panicking, each asserts what its callers rely on.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::config::Cipher;
use crate::config::Starttls;
use crate::config::dialect::getopt::CommandLine;
use crate::config::dialect::hitch::{self, Hitch};
use crate::config::dialect::stud::Stud;
use crate::config::dialect::stunnel::Stunnel;
use crate::config::dialect::writer;
use crate::config::{CertSource, Source, native, text};
use crate::file_store::Found;
use crate::http::forward::{self, RequestRules, Sender};
use crate::http::http1::{self, BodyDecoder, Framing, Head, RequestHead, ResponseHead};
use crate::http::http2::{self, Core, ErrorCode, Event};
use crate::http::path::FilePath;
use crate::http::{StatusCode, Version as HttpVersion, claims};
use crate::http::{decoded_head::REQUEST_LIMITS, http3};
use crate::lab::load;
use crate::pki::certs;
use crate::pki::certs::CertStore;
use crate::pki::certs::staple::{Staple, Subject};
use crate::pki::token;
use crate::pki::x509;
use crate::pki::x509::CertInfo;
use crate::proxy_protocol::incoming;
use crate::proxy_protocol::incoming::Header;
use crate::service::http::handlers::files::reply;
use crate::starttls::{Exchange, Greeting, Step, read_greeting};
use crate::supervisor::upgrade::InheritedStateMessage;
use crate::sys::disk::{Contents, Disk, Kind, LocalDisk, Stamp};
use crate::tls::hello::HelloReader;
use crate::tls::record::{Controls, Opener, Role, Sealer};
use crate::tls::tickets::KeySet;
use crate::tls::tickets::file::FileKeys;

const INPUT: &str = "/input";

/// A disk with one file, so that no input can lead to a real one.
struct Only<'a>(&'a [u8]);

impl Disk for Only<'_> {
    fn read_as(&self, path: &Path, _: crate::sys::disk::FileRole) -> io::Result<Contents> {
        self.stamp(path).map(|_| self.0.to_vec().into())
    }

    fn list(&self, _: &Path) -> io::Result<Vec<PathBuf>> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn stamp(&self, path: &Path) -> io::Result<Stamp> {
        static FILE: LazyLock<Stamp> = LazyLock::new(|| {
            let mut stamp = LocalDisk.stamp(Path::new("/")).expect("there is a root");
            stamp.kind = Kind::File;
            stamp
        });
        if path == Path::new(INPUT) { Ok(*FILE) } else { Err(io::ErrorKind::NotFound.into()) }
    }
}

pub fn pem(bytes: &[u8]) {
    let found = CertStore::default().load(&[CertSource::new(INPUT.into())], &Only(bytes));
    assert!(!found.certificates.is_empty() || found.problems.iter().any(|problem| problem.message.contains(INPUT)));
    let _ = (certs::parse_certificates(Path::new(INPUT), bytes), certs::parse_crls(Path::new(INPUT), bytes));
}

pub fn toml(bytes: &[u8]) {
    match native::load(Path::new(INPUT), &Only(bytes)) {
        Ok(loaded) => assert!(!loaded.config.listeners.is_empty()),
        Err(error) => assert!(error.to_string().contains(INPUT)),
    }
}

pub fn hitch(bytes: &[u8]) {
    dialect(&Hitch(&CommandLine::with_config(INPUT.into()), crate::pki::certs::claims), bytes);
}

pub fn stud(bytes: &[u8]) {
    dialect(&Stud(&CommandLine::with_config(INPUT.into()), crate::pki::certs::claims), bytes);
}

pub fn stunnel(bytes: &[u8]) {
    dialect(&Stunnel(Path::new(INPUT)), bytes);
}

fn dialect(source: &dyn Source, bytes: &[u8]) {
    if let Ok(Ok(converted)) = source.load(&Only(bytes)).map(|loaded| writer::write(&loaded.config)) {
        assert!(converted.parse::<::toml::Table>().is_ok(), "a value broke out of its quotes: {converted}");
    }
}

pub fn ciphers(bytes: &[u8]) {
    let arguments = ["--ciphers", &text::decode(bytes), "site.pem"].map(Into::into).to_vec();
    if let Ok(Ok(loaded)) =
        CommandLine::parse(hitch::FLAGS, arguments).map(|line| Hitch(&line, crate::pki::certs::claims).load(&Only(b"")))
    {
        assert!(loaded.config.listeners.iter().flat_map(|listener| &listener.tls).all(|tls| !tls.ciphers.is_empty()));
    }
}

pub fn proxy(bytes: &[u8]) {
    if let whole @ Header::Whole { length, .. } = incoming::parse(bytes) {
        assert_eq!(incoming::parse(&bytes[..length]), whole);
        assert_eq!(incoming::parse(&bytes[..length - 1]), Header::Incomplete);
    }
}

/// A request for a file gets a reply with only our own fields, and a range within the file.
pub fn http(bytes: &[u8]) {
    let Ok(Some((RequestHead { request, .. }, length))) = RequestHead::parse(bytes) else { return };
    let Ok(path) = FilePath::parse(&request.target) else { return };
    assert!(length <= bytes.len() && !path.relative().starts_with(b"/"));
    let mut dotted = path.relative().split(|&byte| byte == b'/').filter(|segment| segment.starts_with(b"."));
    assert!(dotted.all(|segment| matches!(segment, b"." | b".well-known")));
    for found in [Found::welcome(), Found::Folder] {
        let (response, body) = reply::answer(&request, &request.target, &found);
        let mut head = Vec::new();
        http1::write_response(&response, request.version, true, &mut head);
        let (ResponseHead { response: parsed, .. }, length) =
            ResponseHead::parse(&head).ok().flatten().expect("our own head");
        let ours = ["Cache-Control", "Connection", "Content-Length", "Content-Range", "Content-Type", "Location"];
        assert!(
            length == head.len()
                && parsed.fields.iter().all(|field| ours.iter().any(|name| name.as_bytes() == field.name))
        );
        if let reply::Body::File(variant, range) = body {
            assert!(range.start < range.end && range.end <= variant.size);
        }
    }
}

/// The input follows a greeting, in each role. Its events must be the same however it is split, and a request that is
/// taken must be one request in HTTP/1.1 too.
pub fn http2_frames(bytes: &[u8]) {
    let greeted = |is_server: bool| {
        let (mut client, mut server) = (Core::client(1000), Core::server(Duration::ZERO, Vec::new()));
        let greeting = std::mem::take(if is_server { &mut client.output } else { &mut server.output });
        client.send_request(&crate::http::Request::default(), true);
        let (mut core, mut input) = (if is_server { server } else { client }, &greeting[..]);
        while core.receive(&mut input).expect("our own greeting").is_some() {}
        core
    };
    for is_server in [true, false] {
        let [whole, in_pieces] = [bytes.len().max(1), 1].map(|size| {
            let (mut core, mut seen) = (greeted(is_server), Vec::new());
            for mut piece in bytes.chunks(size) {
                while let Some(event) = core.receive(&mut piece).transpose() {
                    let Ok(event) = event else { return seen };
                    note_event(&mut core, event, &mut seen);
                }
            }
            seen
        });
        assert!(whole == in_pieces);
    }
}

fn note_event(core: &mut Core, event: Event<'_>, seen: &mut Vec<u8>) {
    match &event {
        Event::Data { stream, content, is_last } => {
            seen.extend(content.iter().chain(is_last.then_some(&0)));
            return core.consume(*stream, content.len(), |_, _| false);
        }
        Event::Request { request: Ok(request), .. } => {
            let mut head = Vec::new();
            http1::write_request(request, true, &mut head);
            let lines = head.iter().filter(|&&byte| byte == b'\n').count();
            assert!(lines <= request.fields.len() + 4 && !head.contains(&0));
        }
        Event::Reset { stream, .. } => core.close(*stream, ErrorCode::CANCEL),
        _ => {}
    }
    seen.extend(format!("{event:?}").bytes());
}

/// Whatever a block decodes to, our own encoding of that decodes to the same.
pub fn hpack(bytes: &[u8]) {
    let decode = |block: &[u8]| {
        let mut fields = Vec::new();
        let add = |name: &[u8], value: &[u8]| fields.push((name.to_ascii_lowercase(), value.to_vec()));
        http2::hpack::decode(&mut Default::default(), block, add).ok().map(|_| fields)
    };
    let Some(fields) = decode(bytes) else { return };
    let mut block = Vec::new();
    fields.iter().for_each(|(name, value)| http2::hpack::encode(name, value, &mut block));
    assert!(decode(&block) == Some(fields));
}

/// The input is a request's stream, and then a stream that goes one way. Each must mean the same however it is split.
pub fn http3_frames(bytes: &[u8]) {
    let [whole, in_pieces] = [bytes.len().max(1), 1].map(|size| {
        let (mut reader, mut seen) = (http3::MessageReader::new(REQUEST_LIMITS), Vec::new());
        let is_sound = bytes.chunks(size).all(|piece| note_parts(&mut reader, piece, &mut seen).is_some());
        let mut peer = http3::PeerStreams::default();
        let stop =
            bytes.chunks(size).map(|piece| peer.receive(2, piece)).find(|it| *it != Ok(http3::Reading::Continue));
        (seen, is_sound && reader.end().is_ok(), stop, peer.goaway)
    });
    assert!(whole == in_pieces);
}

fn note_parts(reader: &mut http3::MessageReader, mut input: &[u8], seen: &mut Vec<u8>) -> Option<()> {
    while let Some(part) = reader.read(&mut input).ok()? {
        match part {
            http3::Part::Content(content) => seen.extend(content),
            http3::Part::Head(head) => {
                let request = head.into_request(HttpVersion::Http3, false).ok()?;
                reader.begin_body(request.length);
                http1::write_request(&request, true, seen);
                assert!(seen.iter().filter(|&&byte| byte == b'\n').count() <= request.fields.len() + 4);
            }
        }
    }
    Some(())
}

/// Whatever a section decodes to, our own encoding of that decodes to the same.
pub fn qpack(bytes: &[u8]) {
    let decode = |section: &[u8]| {
        let mut fields = Vec::new();
        let add = |name: &[u8], value: &[u8]| fields.push((name.to_ascii_lowercase(), value.to_vec()));
        http3::qpack::decode(section, add).ok().map(|_| fields)
    };
    let Some(fields) = decode(bytes) else { return };
    let mut section = http3::qpack::PREFIX.to_vec();
    fields.iter().for_each(|(name, value)| http3::qpack::encode(name, value, &mut section));
    assert!(decode(&section) == Some(fields));
}

/// Whatever message we take, the head that we write for it means the same, and its body does however it is split.
pub fn http_proxy(bytes: &[u8]) {
    let mut head = Vec::new();
    let (decoder, length) = if let Ok(Some((RequestHead { mut request, .. }, length))) = RequestHead::parse(bytes) {
        let _ = crate::http::path::readings(request.path());
        claims::forwarded_client(&request.fields, ([0; 4], 0).into(), |_| true);
        let sender = Sender { address: "0.0.0.0", is_tls: true, is_forwarder: true, certificate_name: None };
        forward::prepare_request(&mut request, &sender, &RequestRules::default(), &Default::default());
        http1::write_request(&request, true, &mut head);
        match RequestHead::parse(&head) {
            Ok(Some((RequestHead { request: again, .. }, taken))) => {
                assert!(taken == head.len() && again.length == request.length);
                assert!(
                    (&again.method, &again.target, &again.authority)
                        == (&request.method, &request.target, &request.authority)
                );
            }
            other => assert_eq!(other.err(), Some(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)),
        }
        (BodyDecoder::new(Framing::of(request.length, request.version)), length)
    } else if let Ok(Some((ResponseHead { mut response, framing, .. }, length))) = ResponseHead::parse(bytes) {
        forward::prepare_response(&mut response);
        http1::write_response(&response, HttpVersion::Http11, true, &mut head);
        // However untidy the reply was, ours is tidy.
        if let Ok(Some((again, taken))) = ResponseHead::parse(&head) {
            assert!(taken == head.len() && again.keep_alive);
            assert!((again.response.status, again.response.length) == (response.status, response.length));
        } else {
            assert!(head.len() > ResponseHead::MAX_LENGTH || response.fields.len() > 250);
        }
        (BodyDecoder::for_response(framing), length)
    } else {
        return;
    };
    let [whole, in_pieces] = [bytes.len(), 1].map(|piece| {
        let mut decoder = decoder.clone();
        let (mut content, mut total) = (Vec::new(), 0);
        for part in bytes[length..].to_vec().chunks_mut(piece) {
            let (count, consumed) = decoder.decode(part).ok()?;
            content.extend_from_slice(&part[..count]);
            total += consumed;
        }
        Some((content, total, decoder.is_done(), decoder.take_trailers()))
    });
    assert_eq!(whole, in_pieces);
}

/// The input chooses a cipher, a role and a size of reads. Then come records, each a type, a length and that many bytes,
/// which are sealed with the peer's key. A type of 255 stands for bytes that go on the wire as they are.
pub fn records(bytes: &[u8]) {
    let Some((&[cipher, role, piece], mut bytes)) = bytes.split_first_chunk() else { return };
    let cipher = &Cipher::ALL[usize::from(cipher) % Cipher::ALL.len()];
    let role = if role.is_multiple_of(2) { Role::Server } else { Role::Client };
    let key = || {
        let state = serde_json::json!({
            "cipher": cipher.id, "key": ([1; 32]), "iv": ([2; 12]), "secret": ([[3; 24]; 2]), "sequence": 0, "blocks": 0
        });
        serde_json::from_value(state).expect("a valid key")
    };
    let mut peer = Sealer::new(key());
    let (mut wire, mut sent) = (Vec::new(), Vec::new());
    while let [kind, length, rest @ ..] = bytes
        && let Some((content, after)) = rest.split_at_checked(usize::from(*length))
    {
        let mut record = [0; 300];
        let length = peer.seal_any(*kind, content, &mut record).expect("there is room");
        wire.extend_from_slice(if *kind == 255 { content } else { &record[..length] });
        // In TLS 1.3 a type of zero is padding, and the content then holds the type.
        sent.extend_from_slice(content);
        bytes = after;
    }
    let read = |piece: usize| {
        let (mut opener, mut controls) = (Opener::new(key()), Controls::new(role, cipher.version));
        let (mut consumed, mut data, mut output) = (0, Vec::new(), vec![0; wire.len()]);
        for end in (piece..wire.len() + piece).step_by(piece) {
            let progress = opener.open(&wire[consumed..end.min(wire.len())], &mut output, &mut controls, |_| {});
            consumed += progress.consumed;
            data.extend_from_slice(&output[..progress.data]);
            if !matches!(progress.result, Ok(false)) {
                return (data, Some(progress.result.is_ok()));
            }
        }
        (data, None)
    };
    let whole = read(wire.len().max(1));
    assert!(whole.0.len() <= sent.len() && whole == read(usize::from(piece) + 1));
}

/// However the input is split, it gets the same answers, which are short. A handshake starts with no earlier byte.
pub fn starttls(bytes: &[u8]) {
    for protocol in [Starttls::Postgres, Starttls::Smtp, Starttls::Imap, Starttls::Pop3] {
        let run = |bytes: &[u8], size: usize| {
            let (mut input, mut out, mut taken) = (Vec::new(), Vec::new(), 0);
            let mut exchange = Exchange::start(protocol, "host", &mut out);
            let step = bytes
                .chunks(size)
                .map(|piece| {
                    input.extend(piece);
                    taken += piece.len();
                    exchange.advance(&mut input, &mut out)
                })
                .find(|step| *step != Step::Continue);
            assert!(out.len() < 4096 && (step != Some(Step::StartTls) || input.is_empty() || out.is_empty()));
            (step, out, taken)
        };
        let in_pieces = run(bytes, 1);
        assert!(run(&bytes[..in_pieces.2], bytes.len().max(1)) == in_pieces);
        if let Greeting::Drop(length) = read_greeting(protocol, bytes) {
            assert!(length == 0 || bytes[length - 1] == b'\n');
        }
    }
}

pub fn client_hello(bytes: &[u8]) {
    let mut reader = HelloReader::default();
    if reader.feed(bytes) == Ok(true)
        && let Ok(hello) = reader.hello()
    {
        let text = hello.describe_algorithms() + &hello.describe_protocols() + &hello.name().unwrap_or_default();
        assert!(text.len() < 3000 && !text.contains(char::is_control));
    }
}

/// The input is a key file, a ticket, and the damage to do to a real ticket.
pub fn tickets(bytes: &[u8]) {
    static KEYS: LazyLock<Arc<KeySet>> = LazyLock::new(super::ticket_keys);
    if let Ok(keys) = FileKeys::parse(Path::new(INPUT), bytes) {
        assert!(FileKeys::parse(Path::new(INPUT), keys.rotated().to_text().as_bytes()).is_ok());
    }
    assert!(KEYS.open(bytes, &[0; 32], 0).is_err());
    let real = KEYS.seal(b"session", &[0; 32]).expect("sealing works");
    let damaged: Vec<u8> = real.iter().zip(bytes.iter().chain(std::iter::repeat(&0))).map(|(a, b)| a ^ b).collect();
    // The two tickets are never compared, or the fuzzer would copy the real one from the operands.
    let is_intact = bytes.iter().take(real.len()).all(|byte| *byte == 0);
    assert_eq!(KEYS.open(&damaged, &[0; 32], 0).is_ok(), is_intact);
}

pub fn upgrade(bytes: &[u8]) {
    let Ok(message) = serde_json::from_slice::<InheritedStateMessage>(bytes) else { return };
    let (reader, writer) = io::pipe().expect("there are descriptors");
    if let Ok(inherited) = message.accept(vec![reader.into(), writer.into()]) {
        assert!(inherited.listening.all().all(|set| !set.sockets.is_empty()));
        crate::tls::tickets::Rotator::inherit(inherited.ticket_keys).keys(&Default::default(), 1 << 31);
    }
}

/// The input is a certificate, its issuer's, and a response about it, all in DER.
pub fn ocsp_staple(bytes: &[u8]) {
    let Some(&[leaf, issuer, response]) = x509::values(bytes).as_deref() else { return };
    let Some((leaf, issuer)) = CertInfo::parse(leaf).zip(CertInfo::parse(issuer)) else { return };
    let now = leaf.not_before + Duration::from_secs(3600);
    if let Ok(staple) = Staple::check_for(response, &Subject { leaf, issuer }, now) {
        assert!(staple.der == response && staple.expires >= now);
    }
}

/// The input is a URL and a reply, as `bench` reads them. A reply must mean the same however it is split.
pub fn lab_input(bytes: &[u8]) {
    let _ = load::url::parse(&String::from_utf8_lossy(bytes));
    let [whole, in_pieces] = [bytes.len().max(1), 1].map(|size| {
        let mut reply = load::reply::Reply::default();
        (bytes.chunks(size).all(|piece| reply.feed(piece).is_ok()), reply.is_done(), reply.body_bytes)
    });
    assert!(whole == in_pieces && whole.2 <= bytes.len() as u64);
}

pub fn token_uri(bytes: &[u8]) {
    let (uri, pin_file) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').unwrap_or(bytes.len()));
    let _ = token::uri::TokenUri::parse(&String::from_utf8_lossy(uri), pin_file.get(1..));
}

/// The seeds include every input that has ever made a target fail.
#[cfg(test)]
mod seeds {
    macro_rules! replay {
        ($($target:ident)*) => {$(
            #[test]
            fn $target() {
                let seeds = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/", stringify!($target))).unwrap();
                assert!(seeds.map(|seed| super::$target(&std::fs::read(seed.unwrap().path()).unwrap())).count() > 0);
            }
        )*};
    }

    replay!(pem toml hitch stud stunnel ciphers proxy http http_proxy http2_frames hpack http3_frames qpack starttls records client_hello tickets upgrade ocsp_staple lab_input token_uri);
}

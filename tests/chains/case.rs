//! One chain with the settings that it meets, and the verdicts of Ringbolt and of `openssl verify` on it.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::thread;

use rustls::crypto::aws_lc_rs::{default_provider, sign};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::support::{Backend, EchoBackend, Folder, Offer};
use super::writer::{Identity, Profile};

/// One certificate of a chain, and where it is found.
#[derive(Clone, Debug, Default)]
pub struct Link {
    pub profile: Profile,
    /// It is in Ringbolt's file of CAs.
    pub is_listed: bool,
    /// The peer does not send it.
    pub is_withheld: bool,
    pub is_revoked: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// The names are `client_names`.
    Client(&'static [&'static str]),
    /// The name is `backend_tls.name`.
    Backend(&'static str),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub role: Role,
    /// The first is the peer's own. Each is issued by the next, and the last by itself.
    pub links: Vec<Link>,
}

/// A case whose certificates have been made.
pub struct Issued<'a> {
    pub case: &'a Case,
    identities: Vec<Identity>,
}

impl Case {
    pub fn issue(&self) -> Issued<'_> {
        let mut identities: Vec<Identity> = Vec::new();
        for (link, serial) in self.links.iter().rev().zip(1..) {
            identities.insert(0, Identity::new(&link.profile, serial, identities.first()));
        }
        Issued { case: self, identities }
    }

    /// The listed certificate that is nearest to the peer.
    pub fn anchor(&self) -> usize {
        self.links.iter().position(|link| link.is_listed).unwrap()
    }

    /// The last of the listed certificates that follow the anchor without a gap.
    pub fn top(&self) -> usize {
        (self.anchor()..self.links.len()).take_while(|&index| self.links[index].is_listed).last().unwrap()
    }
}

impl Issued<'_> {
    /// With `-partial_chain` OpenSSL stops at the first certificate that it trusts. So it is told to trust only the top
    /// one, and then applies the limits of all the listed issuers. It is shown none above that, since a peer could
    /// leave those out.
    pub fn openssl_verdict(&self) -> Result<(), String> {
        let (folder, top) = (tempfile::tempdir().unwrap(), self.case.top());
        let mut command = Command::new("openssl");
        command.current_dir(&folder).args(["verify", "-partial_chain", "-no-CApath", "-no-CAstore"]);
        let others = Some(self.pems(|index, link| index <= top && (link.is_listed || !link.is_withheld)));
        let trusted = Some(self.identities[top].pem());
        for (option, contents) in [("-CAfile", trusted), ("-untrusted", others), ("-CRLfile", self.revocation_lists())]
        {
            let Some(contents) = contents else { continue };
            std::fs::write(folder.path().join(&option[1..]), contents).unwrap();
            command.args([option, &option[1..]]).args((option == "-CRLfile").then_some("-crl_check_all"));
        }
        match self.case.role {
            Role::Client(_) => command.args(["-purpose", "sslclient"]),
            Role::Backend(name) => command.args(["-purpose", "sslserver", "-verify_hostname", name]),
        };
        std::fs::write(folder.path().join("peer"), self.identities[0].pem()).unwrap();
        let output = command.arg("peer").output().expect("needs openssl");
        let complaint = String::from_utf8_lossy(&output.stderr);
        if output.status.success() {
            return Ok(());
        }
        let reason = complaint.lines().find_map(|line| Some(line.split_once(" depth lookup: ")?.1));
        Err(reason.unwrap_or_else(|| panic!("openssl gave no verdict: {complaint}\n{:#?}", self.case)).to_owned())
    }

    fn pems(&self, is_wanted: impl Fn(usize, &Link) -> bool) -> String {
        let wanted = self.case.links.iter().enumerate().filter(|&(index, link)| is_wanted(index, link));
        wanted.map(|(index, _)| self.identities[index].pem()).collect()
    }

    /// If any certificate is revoked, each issuer has a list.
    fn revocation_lists(&self) -> Option<String> {
        let links = &self.case.links;
        let lists = self.identities.windows(2).zip(links);
        let lists = lists.map(|(pair, link)| pair[1].revocation_list(link.is_revoked.then_some(&pair[0])));
        links.iter().any(|link| link.is_revoked).then(|| lists.collect())
    }

    fn credentials(&self) -> Arc<SingleCertAndKey> {
        let sent = self.case.links.iter().zip(&self.identities).filter(|(link, _)| !link.is_withheld);
        let key = PrivateKeyDer::Pkcs8(self.identities[0].key.serialize_der().into());
        let chain = sent.map(|(_, identity)| identity.der.clone().into()).collect();
        Arc::new(CertifiedKey::new(chain, sign::any_supported_type(&key).unwrap()).into())
    }
}

/// Returns whether Ringbolt accepts each peer, and its log. One server has a listener for each.
pub fn ringbolt_verdicts(peers: &[Issued<'_>]) -> (Vec<bool>, String) {
    let folder = Folder::new();
    let mut tables = Vec::new();
    // Listeners with different policies may not share a backend.
    let mut backends = Vec::new();
    let ports: Vec<_> = peers.iter().map(|_| Backend::new()).collect();
    for (index, peer) in peers.iter().enumerate() {
        let ca = folder.write(&format!("{index}.ca"), peer.pems(|_, link| link.is_listed));
        let crl = peer.revocation_lists().map(|lists| folder.write(&format!("{index}.crl"), lists));
        tables.push(match peer.case.role {
            Role::Client(names) => {
                let echo = EchoBackend::new();
                let crl = crl.map(|crl| format!("client_crl = {crl:?}")).unwrap_or_default();
                let names = if names.is_empty() { String::new() } else { format!("client_names = {names:?}") };
                let table = format!("{}\nclient_ca = {ca:?}\n{crl}\n{names}", echo.setting());
                backends.push(echo);
                table
            }
            Role::Backend(name) => {
                let crl = crl.map(|crl| format!(", crl = {crl:?}")).unwrap_or_default();
                format!("{}\nbackend_tls = {{ ca = {ca:?}, name = {name:?}{crl} }}", ports[index].setting())
            }
        });
    }
    let listeners = tables.join("\n[[listener]]\naddress = '127.0.0.1:0'\ncerts = ['site.pem']\n");
    let server = folder.serve("shards = 1\nlog.level = 'debug'", &listeners);
    assert_eq!(server.addresses.len(), peers.len());
    let verdicts = peers.iter().zip(ports).zip(&server.addresses).map(|((peer, port), &address)| {
        let mut offer = Offer::new();
        let credentials = peer.credentials();
        match peer.case.role {
            Role::Client(_) => offer.config.client_auth_cert_resolver = credentials,
            Role::Backend(_) => drop(thread::spawn(move || echo_over_tls(&port, credentials))),
        }
        let result = offer.connect(address).and_then(|mut client| client.try_echo(b"!"));
        let has_hung = result.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
        assert!(!has_hung, "no verdict came on {:#?}", peer.case);
        result.is_ok()
    });
    (verdicts.collect(), server.log())
}

fn echo_over_tls(port: &Backend, credentials: Arc<SingleCertAndKey>) -> std::io::Result<()> {
    let builder = ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_no_client_auth().with_cert_resolver(credentials);
    let mut stream = StreamOwned::new(ServerConnection::new(config.into()).unwrap(), port.accept());
    let mut byte = [0];
    stream.read_exact(&mut byte)?;
    stream.write_all(&byte)?;
    stream.read_to_end(&mut Vec::new()).map(drop)
}

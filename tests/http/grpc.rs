//! grpcio as the client and as two backends, on the same host as a web site. It needs Debian's python3-grpcio.

use std::fs::File;

use crate::application::HERE;
use crate::origin::Origin;
use crate::support::*;
use crate::wire::get;

#[test]
#[ignore = "needs python3-grpcio"]
fn calls_are_balanced_stream_both_ways_are_cancelled_and_fail_as_grpc() {
    let folder = Folder::new();
    let python = |folder: &Folder, arguments| {
        folder.command_of("/usr/bin/python3", &format!("-B {HERE}/grpc_peer.py {arguments}"))
    };
    let output = File::create(folder.path("ports")).unwrap();
    let _backends = Process(python(&folder, "serve".to_owned()).stdout(output).spawn().unwrap());
    assert!(eventually(|| folder.read("ports").contains('\n')), "needs python3-grpcio");
    let route = |path, backends| {
        format!("[[listener.route]]\npaths = ['{path}']\nbackend_protocol = 'h2'\nbackends = {backends}")
    };
    let live = route("/shop.Stock", folder.read("ports") + "health_check = true");
    let dead = route("/shop.Gone", format!("['127.0.0.1:{}']", free_port()));
    let site = Origin::new("site");
    let server = folder.serve("shards = 1", &format!("mode = 'http'\n{}\n{live}\n{dead}", site.setting()));
    let output = python(&server.folder, server.address().port().to_string()).output().unwrap();
    assert!(output.status.success(), "{}\n{}", String::from_utf8_lossy(&output.stderr), server.log());
    assert!(get(&mut server.connect(), "localhost", "/").body.starts_with("site "));
    assert_eq!(server.metric("ringbolt_requests_total status=\"503\""), 1.0);
    assert!(!server.log().contains("health check failed"), "{}", server.log());
}

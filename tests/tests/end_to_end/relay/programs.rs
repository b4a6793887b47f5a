//! Debian's programs, unchanged, with the relay in front of them.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use usnet_tests::pattern::pattern;
use usnet_tests::rig::{CLIENT, Host, Process, SERVER, debian_server, program, wait_until};

use super::site::{Site, TcpInput};
use crate::support::at;

/// Runs `test` behind these flags, with 20 MB in the file `large`. The kernel may see only the relay.
fn behind_relay(flags: &str, test: impl FnOnce(&Site)) {
    let site = Site::default();
    fs::write(site.directory.path().join("large"), pattern(20_000_000)).unwrap();
    let (_daemon, input) = (site.daemon_with(flags), TcpInput::of(&site.server));
    test(&site);
    input.check();
}

/// Starts a shell's script on a host, in the scratch directory.
fn script(site: &Site, host: &Host, lines: &str) -> Process {
    let mut shell = Command::new("bash");
    host.spawn(
        shell
            .args(["-o", "pipefail", "-ec", lines])
            .current_dir(&site.directory),
    )
}

fn wait_for_listener(host: &Host, server: &mut Process) {
    wait_until("the listener", || {
        assert!(server.is_running());
        !host.run("ss -Hlnt sport < 1024").is_empty()
    });
}

pub(super) fn openssh_logs_in_and_copies_a_large_file() {
    behind_relay("--relay tcp:22", |site| {
        // sshd needs an account and a directory, which it gets in a mount namespace of its own.
        let mut sshd = site.shell(&format!(
            "ssh-keygen -q -t ed25519 -N '' -f key
            printf 'root:*:0:0::/:/bin/sh\\nsshd:*:65534:65534::/:/bin/false\\n' >passwd
            printf '%s\\n' \"HostKey $PWD/key\" \"AuthorizedKeysFile $PWD/key.pub\" 'StrictModes no' \
                'PidFile none' 'Subsystem sftp internal-sftp' >sshd_config
            exec unshare --mount sh -ec 'mount --bind passwd /etc/passwd; mount -t tmpfs none /run
                mkdir -m 755 /run/sshd; exec {} -D -e -f $PWD/sshd_config'",
            debian_server("sshd")
        ));
        wait_for_listener(&site.server, &mut sshd);
        let options = "-F none -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        for (client, server) in CLIENT.into_iter().zip(SERVER) {
            let login = format!("ssh {options} -tt root@{server} 'echo $SSH_CLIENT'");
            let seen = script(site, &site.client, &login).success();
            assert!(seen.starts_with(&format!("{client} ")), "{seen}");
        }
        let copy = format!(
            "scp {options} large root@{}:$PWD/up; scp {options} root@[{}]:$PWD/up down; cmp large down",
            SERVER[0], SERVER[1]
        );
        script(site, &site.client, &copy).success();
    });
}

fn start_nginx(site: &Site, host: &Host) -> Process {
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"));
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}}
        http {{ access_log access.log; sendfile on; {}
            server {{ listen [::]:80 ipv6only=off; listen [::]:443 ssl ipv6only=off; root .;
                ssl_certificate certificate; ssl_certificate_key key; }} }}",
        paths.concat()
    );
    fs::write(site.directory.path().join("nginx.conf"), settings).unwrap();
    let start = format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server \
            -addext subjectAltName=IP:{},IP:{} -keyout key -out certificate
        exec {} -p $PWD -c nginx.conf -e stderr",
        SERVER[0],
        SERVER[1],
        debian_server("nginx")
    );
    let mut nginx = script(site, host, &start);
    wait_for_listener(host, &mut nginx);
    nginx
}

const CURL: &str = "curl --silent --show-error --fail --globoff --noproxy '*' --cacert certificate";

pub(super) fn nginx_serves_with_sendfile_and_tls() {
    behind_relay("--relay tcp:80,tcp:443", |site| {
        let _nginx = start_nginx(site, &site.server);
        for (server, (scheme, port)) in SERVER
            .into_iter()
            .flat_map(|it| [(it, ("http", 80)), (it, ("https", 443))])
        {
            let fetch = format!("{CURL} {scheme}://{}/large | cmp - large", at(server, port));
            script(site, &site.client, &fetch).success();
        }
        let log = fs::read_to_string(site.directory.path().join("access.log")).unwrap();
        assert!(
            CLIENT
                .iter()
                .all(|client| log.contains(&format!("{client} - -"))),
            "{log}"
        );
    });
}

pub(super) fn redis_answers_its_client() {
    behind_relay("--relay tcp:6379", |site| {
        // The package redis-server adds only a system service, and a link of that name to this program.
        let mut redis = Command::new("redis-check-rdb");
        redis.arg0("redis-server").current_dir(&site.directory);
        let mut redis = site
            .server
            .spawn(redis.args(["--protected-mode", "no", "--save", ""]));
        redis.wait_for_text("Ready to accept connections");
        let [v4, v6] = SERVER;
        let session = format!(
            "redis-cli -h {v4} -x set key <large; redis-cli -h {v6} get key | head -c -1 | cmp - large
            redis-benchmark -h {v4} -q -n 5000 -c 20 -t incr >/dev/null; redis-cli -h {v6} get counter:__rand_int__"
        );
        assert_eq!(script(site, &site.client, &session).success(), "OK\n5000\n");
    });
}

pub(super) fn curl_and_reqwest_call_out() {
    behind_relay("--relay-outgoing", |site| {
        let _nginx = start_nginx(site, &site.client);
        for url in CLIENT.map(|peer| format!("http://{}/large", at(peer, 80))) {
            for client in [CURL, program("stock_reqwest").to_str().unwrap()] {
                script(
                    site,
                    &site.server,
                    &format!("{client} '{url}' | cmp - large"),
                )
                .success();
            }
        }
    });
}

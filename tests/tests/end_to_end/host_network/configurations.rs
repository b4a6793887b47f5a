//! Host configurations from the documentation of clouds, routing daemons and container networks.

use std::net::IpAddr;

use usnet_packet::wildcard;
use usnet_tests::rig::{Setup, Testbed};

use super::site::{Site, on_both_stacks, sh};
use crate::support::{at, echo};

/// The server has 198.51.100.1 and 2001:db8::1 on `wire`, and the router `.2` and `::2`. A second link,
/// `side`, joins them in 192.0.2.0/24 and 2001:db8:2::/64. The far host is in 203.0.113.0/25 and
/// 2001:db8:1::/64. The server's default routes lead to a gateway that does not exist.
pub(super) struct Case {
    pub(super) name: &'static str,
    /// Shell commands for each host.
    server: &'static str,
    router: &'static str,
    /// The interfaces that usnetd holds.
    interfaces: &'static [&'static str],
    /// The addresses on which the service answers, and from which it calls.
    addresses: &'static [&'static str],
    /// Whether it must bind the address to call from it.
    binds: bool,
    /// Whether its calls leave by a device that usnetd does not hold, and so are the kernel's.
    kernel_calls: bool,
    pub(super) depends_on_backend: bool,
}

const BOTH: &[&str] = &["198.51.100.1", "2001:db8::1"];
const IPV4: &[&str] = &["198.51.100.1"];
const VIRTUAL: &[&str] = &["203.0.113.200", "2001:db8:7::7"];
const ROUTES_TO_VIRTUAL: &str = "
    ip route add 203.0.113.192/26 via 198.51.100.1; ip route add 2001:db8:7::/64 via 2001:db8::1";

const PLAIN: Case = Case {
    name: "",
    server: "",
    router: "",
    interfaces: &["wire"],
    addresses: BOTH,
    binds: false,
    kernel_calls: false,
    depends_on_backend: false,
};

/// Defines `both`, which runs a command for each IP version with `$gateway` as the router's address,
/// and `working_default`.
const PRELUDE: &str = r#"
    both() {
        v=-4 any=0.0.0.0/0 host=198.51.100.1 gateway=198.51.100.2 side=192.0.2.2; eval "$1"
        v=-6 any=::/0 host=2001:db8::1 gateway=2001:db8::2 side=2001:db8:2::2; eval "$1"
    }
    working_default() { both "ip \$v route replace default via \$gateway $*"; }
    drop_unless() {
        nft "add table netdev t; add chain netdev t c { type filter hook ingress device wire priority 0; }"
        for rule; do nft add rule netdev t c $rule accept; done
        nft add rule netdev t c meta l4proto "{ tcp, udp }" drop
    }
"#;

pub(super) const ON_ANY_KERNEL: &[Case] = &[
    // Google Cloud's guest agent, for a balancer's address.
    Case {
        name: "local_route",
        server: "working_default
            ip route add local 203.0.113.200/32 dev wire; ip route add local 2001:db8:7::7/128 dev wire
            sysctl -qw net.ipv6.ip_nonlocal_bind=1",
        router: ROUTES_TO_VIRTUAL,
        addresses: VIRTUAL,
        binds: true,
        ..PLAIN
    },
    // AnyIP, and Google Cloud's alias ranges.
    Case {
        name: "local_range",
        server: "working_default
            ip route add local 203.0.113.192/26 dev lo; ip route add local 2001:db8:7::/64 dev lo
            sysctl -qw net.ipv6.ip_nonlocal_bind=1",
        router: ROUTES_TO_VIRTUAL,
        addresses: VIRTUAL,
        binds: true,
        ..PLAIN
    },
    // An anycast address that BGP announces.
    Case {
        name: "loopback_address_as_preferred_source",
        server: "ip address add 203.0.113.200/32 dev lo; ip address add 2001:db8:7::7/128 dev lo
            ip route replace default via 198.51.100.2 src 203.0.113.200
            ip route replace default via 2001:db8::2 src 2001:db8:7::7",
        router: ROUTES_TO_VIRTUAL,
        addresses: VIRTUAL,
        ..PLAIN
    },
    // EC2 with two interfaces.
    Case {
        name: "table_by_source",
        server: "working_default table 100; both 'ip $v rule add from $host lookup 100'",
        binds: true,
        ..PLAIN
    },
    Case {
        name: "table_by_user",
        server: "working_default table 100; both 'ip $v rule add uidrange 0-0 lookup 100'",
        ..PLAIN
    },
    Case {
        name: "table_by_port",
        server: "working_default table 100
            both 'for it in sport dport; do ip $v rule add $it 80-81 lookup 100; done'",
        ..PLAIN
    },
    // wg-quick and Tailscale.
    Case {
        name: "suppressed_default_and_inverted_mark",
        server: "working_default table 100
            both 'ip $v rule add not fwmark 51820 lookup 100; ip $v rule add lookup main suppress_prefixlength 0'",
        ..PLAIN
    },
    Case {
        name: "throw_route",
        server: "working_default table 101
            both 'ip $v route add throw $any table 100; ip $v rule add lookup 101; ip $v rule add lookup 100'",
        ..PLAIN
    },
    // Hetzner and Google Cloud give a host a /32.
    Case {
        name: "gateway_outside_the_subnet",
        server: "ip -4 address flush dev wire; ip address add 198.51.100.1/32 dev wire
            ip route add default via 198.51.100.2 dev wire onlink",
        addresses: IPV4,
        ..PLAIN
    },
    // Calico.
    Case {
        name: "link_local_gateway_by_proxy_arp",
        server: "ip route add 169.254.1.1 dev wire; ip route replace default via 169.254.1.1",
        router: "ip route add 169.254.1.1 via 203.0.113.2
            sysctl -qw net.ipv4.conf.wire.proxy_arp=1 net.ipv4.neigh.wire.proxy_delay=0",
        addresses: IPV4,
        ..PLAIN
    },
    // FRR's BGP unnumbered (RFC 8950).
    Case {
        name: "ipv6_next_hop_for_ipv4",
        server: "ip -4 route replace default via inet6 fe80::2 dev wire",
        router: "ip address add fe80::2/64 dev wire nodad",
        addresses: IPV4,
        ..PLAIN
    },
    // FRR with `nexthop_compat_mode` off.
    Case {
        name: "nexthop_objects",
        server: "sysctl -qw net.ipv4.nexthop_compat_mode=0
            both 'ip nexthop add id ${v#-} via $gateway dev wire; ip $v route replace default nhid ${v#-}'",
        ..PLAIN
    },
    Case {
        name: "equal_cost_paths_over_two_held_links",
        server: "both 'ip $v route replace default nexthop via $gateway nexthop via $side'",
        interfaces: &["wire", "side"],
        binds: true,
        ..PLAIN
    },
    Case {
        name: "route_back_by_another_held_link",
        server: "both 'ip $v route replace default via $side'",
        interfaces: &["wire", "side"],
        binds: true,
        ..PLAIN
    },
    Case {
        name: "route_back_by_a_link_that_is_not_held",
        server: "both 'ip $v route replace default via $side'",
        binds: true,
        kernel_calls: true,
        depends_on_backend: true,
        ..PLAIN
    },
    // Flannel.
    Case {
        name: "route_back_through_vxlan",
        server: "ip link add tunnel up type vxlan id 1 remote 192.0.2.2 dstport 4789
            ip -4 route replace default via inet6 fe80::2 dev tunnel; ip route replace default via fe80::2 dev tunnel",
        router: "ip link add tunnel up type vxlan id 1 remote 192.0.2.1 dstport 4789
            ip address add fe80::2/64 dev tunnel nodad",
        binds: true,
        kernel_calls: true,
        ..PLAIN
    },
    // keepalived's `use_vmac`.
    Case {
        name: "address_on_a_macvlan",
        server: "working_default
            ip link add vrrp link wire up address 00:00:5e:00:01:33 type macvlan mode private
            sysctl -qw net.ipv4.conf.all.arp_ignore=1
            ip address add 198.51.100.7/32 dev vrrp; ip address add 2001:db8::7/128 dev vrrp nodad",
        addresses: &["198.51.100.7", "2001:db8::7"],
        binds: true,
        ..PLAIN
    },
    Case {
        name: "route_by_a_macvlan",
        server: "ip link add second link wire up address 02:00:00:00:00:07 type macvlan
            ip address flush dev wire scope global
            ip address add 198.51.100.1/24 dev second; ip address add 2001:db8::1/64 dev second nodad
            sysctl -qw net.ipv4.conf.all.arp_ignore=1; both 'ip $v route flush exact $any'; working_default",
        router: "drop_unless 'ether saddr 02:00:00:00:00:07'",
        ..PLAIN
    },
    // libvirt and Proxmox.
    Case {
        name: "bridge",
        server: "ip link set wire down; ip link set wire name port; ip address flush dev port
            ip link add wire up type bridge; ip link set port master wire up
            ip address add 198.51.100.1/24 dev wire; ip address add 2001:db8::1/64 dev wire nodad
            working_default",
        ..PLAIN
    },
    // Azure's and AWS's advice for VPN gateways. Longer packets vanish.
    Case {
        name: "route_with_an_mtu",
        server: "working_default mtu 1400; ethtool -K wire tso off gso off",
        router: "drop_unless 'meta length <= 1400'",
        ..PLAIN
    },
    Case {
        name: "route_with_advmss_and_hoplimit",
        server: "working_default advmss 1000 hoplimit 33",
        router: "drop_unless 'ip ttl 33' 'ip6 hoplimit 33'
            nft insert rule netdev t c tcp option maxseg size '>' 1000 drop",
        ..PLAIN
    },
    Case {
        name: "default_ttl",
        server: "working_default; sysctl -qw net.ipv4.ip_default_ttl=77 net.ipv6.conf.wire.hop_limit=78",
        router: "drop_unless 'ip ttl 77' 'ip6 hoplimit 78'",
        ..PLAIN
    },
];

/// These need drivers that only the guest's kernel is known to have.
pub(super) const IN_GUEST: &[Case] = &[
    Case {
        name: "bond",
        server: "ip link set wire down; ip link set wire name member; ip address flush dev member
            ip link add wire type bond mode active-backup; ip link set member master wire; ip link set wire up
            ip address add 198.51.100.1/24 dev wire; ip address add 2001:db8::1/64 dev wire nodad
            working_default",
        ..PLAIN
    },
    Case {
        name: "route_back_by_a_vlan",
        server: "ip link add tagged link wire up type vlan id 7
            ip -4 route replace default via inet6 fe80::2 dev tagged; ip route replace default via fe80::2 dev tagged",
        router: "ip link add tagged link wire up type vlan id 7; ip address add fe80::2/64 dev tagged nodad",
        binds: true,
        ..PLAIN
    },
    // The tunnel itself runs over the link that usnetd holds.
    Case {
        name: "route_back_through_wireguard",
        server: "ip link add wg type wireguard
            echo 0MWkx3EjG5A0mPcsxEWTqNq2oYt1VxyZ2cLQfS5Vv1Y= | wg set wg private-key /proc/self/fd/0 peer \
                $(echo mBpQ0y3vJ9T0d4yN1c8kqZ2rXw5sL7uH6eA1fG3iV2o= | wg pubkey) \
                endpoint 198.51.100.2:51820 allowed-ips 0.0.0.0/0,::/0
            ip link set wg up; both 'ip $v route replace default dev wg'",
        router: "ip link add wg type wireguard
            echo mBpQ0y3vJ9T0d4yN1c8kqZ2rXw5sL7uH6eA1fG3iV2o= | wg set wg private-key /proc/self/fd/0 \
                listen-port 51820 peer $(echo 0MWkx3EjG5A0mPcsxEWTqNq2oYt1VxyZ2cLQfS5Vv1Y= | wg pubkey) \
                allowed-ips 0.0.0.0/0,::/0
            ip link set wg up",
        binds: true,
        kernel_calls: true,
        ..PLAIN
    },
    // kube-proxy's IPVS mode, and NodeLocal DNSCache.
    Case {
        name: "address_on_a_dummy",
        server: "working_default; ip link add services up type dummy
            ip address add 203.0.113.200/32 dev services; ip address add 2001:db8:7::7/128 dev services nodad",
        router: ROUTES_TO_VIRTUAL,
        addresses: VIRTUAL,
        binds: true,
        ..PLAIN
    },
    Case {
        name: "route_by_an_ipvlan",
        server: "ip link add second link wire up type ipvlan mode l2; ip address flush dev wire scope global
            ip address add 198.51.100.1/24 dev second; ip address add 2001:db8::1/64 dev second nodad
            both 'ip $v route flush exact $any'; working_default",
        ..PLAIN
    },
    // A home or branch network with two providers.
    Case {
        name: "source_specific_default",
        server: "ip -6 route delete default; ip route add default from 2001:db8::/64 via 2001:db8::2",
        addresses: &["2001:db8::1"],
        binds: true,
        ..PLAIN
    },
];

impl Case {
    /// On each address, the service answers and calls, and so does a program on the kernel.
    pub(super) fn check(&self, setup: Setup) {
        on_both_stacks(
            || Testbed::new(setup),
            |site| {
                self.configure(site);
                let more = self.interfaces[1..]
                    .iter()
                    .map(|it| format!("--interface {it} "));
                site.take_over(&format!(
                    "{} --allow-kernel tcp:81",
                    String::from_iter(more)
                ));
                let _far = site.answer_far();
                let _kernels = site.bed.kernel_service(&site.bed.server, "[::]:81");
                for address in self.addresses.iter().map(|it| it.parse().unwrap()) {
                    self.check_address(site, address);
                }
            },
        );
    }

    fn configure(&self, site: &Site) {
        let (server, router) = (&site.bed.server, &site.bed.client);
        server.add_veth(router, "side", 1);
        let side = |host| {
            format!(
                "ip address add 192.0.2.{host}/24 dev side; ip address add 2001:db8:2::{host}/64 dev side nodad"
            )
        };
        let dead =
            "ip route replace default via 198.51.100.9; ip route replace default via 2001:db8::9";
        let small_subnet =
            "ip -4 address flush dev beyond; ip address add 203.0.113.2/25 dev beyond
            ip route add default via 203.0.113.1";
        sh(&site.far, small_subnet);
        sh(router, &[PRELUDE, &side(2), self.router].join("\n"));
        sh(server, &[PRELUDE, &side(1), dead, self.server].join("\n"));
    }

    fn check_address(&self, site: &Site, address: IpAddr) {
        let _service = site.answer(at(address, 80));
        site.assert_answers(at(address, 80));
        echo(&site.far, at(address, 81), 50_000);
        let from = if self.binds {
            address
        } else {
            wildcard(address)
        };
        let by_kernel = self.kernel_calls || !site.is_usnet;
        assert_eq!(site.call(from), (address, by_kernel));
        let call = format!("call {} {}", at(site.far_like(address), 80), at(from, 0));
        site.bed
            .start("service_kernel", &format!("{call} connected"))
            .success();
    }
}

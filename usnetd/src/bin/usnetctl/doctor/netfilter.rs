//! The host's own firewall rules, which no endpoint's frame passes.

use std::collections::BTreeMap;
use std::fs;
use std::io;

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use nix::sys::socket::SockProtocol;
use usnet_devices::os::Netlink;

/// `NF_DROP`.
const DROP: u32 = 0;

fn list(
    request: NfTablesMessage,
    mut visit: impl FnMut(String, NfTablesMessage),
) -> io::Result<()> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let mut netlink = Netlink::to(SockProtocol::NetlinkNetFilter)?;
    netlink.visit(NetfilterMessage::new(header, request), |answer| {
        let family = match u8::from(answer.header.family) {
            1 => "inet",
            2 => "ip",
            3 => "arp",
            5 => "netdev",
            7 => "bridge",
            _ => "ip6",
        };
        if let NetfilterMessageInner::NfTables(message) = answer.inner {
            visit(family.into(), message);
        }
    })
}

/// A line for each table that has rules, or a chain that drops by default.
pub(super) fn rules_in_force() -> io::Result<Vec<String>> {
    let mut tables = BTreeMap::<String, (usize, Vec<String>)>::new();
    let attributes = Vec::new();
    list(
        NfTablesMessage::GetRule(RuleMessage { attributes }),
        |family, message| {
            let NfTablesMessage::NewRule(rule) = message else {
                return;
            };
            for attribute in rule.attributes {
                if let RuleAttribute::Table(table) = attribute {
                    tables.entry(format!("{family} {table}")).or_default().0 += 1;
                }
            }
        },
    )?;
    let attributes = Vec::new();
    list(
        NfTablesMessage::GetChain(ChainMessage { attributes }),
        |family, message| {
            let NfTablesMessage::NewChain(chain) = message else {
                return;
            };
            let (mut table, mut name, mut drops) = (String::new(), String::new(), false);
            for attribute in chain.attributes {
                match attribute {
                    ChainAttribute::Table(its) => table = format!("{family} {its}"),
                    ChainAttribute::Name(its) => name = its,
                    ChainAttribute::Policy(policy) => drops = policy == DROP,
                    _ => {}
                }
            }
            if drops {
                tables.entry(table).or_default().1.push(name);
            }
        },
    )?;
    let modern = tables
        .into_iter()
        .map(|(table, (rules, dropping))| match &dropping[..] {
            [] => format!("nftables table {table} has {rules} rules"),
            chains => format!(
                "nftables table {table} has {rules} rules, and drops by default in {}",
                chains.join(", ")
            ),
        });
    let legacy = [("ip", "iptables"), ("ip6", "ip6tables")]
        .into_iter()
        .filter_map(|(family, tool)| {
            let names = fs::read_to_string(format!("/proc/net/{family}_tables_names")).ok()?;
            let names = Vec::from_iter(names.lines()).join(", ");
            (!names.is_empty()).then(|| format!("{tool}-legacy has the tables {names}"))
        });
    Ok(modern.chain(legacy).collect())
}

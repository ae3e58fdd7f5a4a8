// Package datadir names the places in a data directory, and keeps two processes out of one.
package datadir

import "path/filepath"

// Dir is the path of a data directory.
type Dir string

// Path joins elem to the directory.
func (d Dir) Path(elem ...string) string {
	return filepath.Join(append([]string{string(d)}, elem...)...)
}

// Server holds everything that belongs to the server role.
func (d Dir) Server() string { return d.Path("server") }

// TLS holds the certificate authorities and the server's certificates.
func (d Dir) TLS() string { return d.Path("server", "tls") }

// DB holds the datastore, its former copies and its snapshots.
func (d Dir) DB() string { return d.Path("server", "db") }

// Etcd is the embedded member's data directory.
func (d Dir) Etcd() string { return d.Path("server", "db", "etcd") }

// Snapshots is the default place for snapshots.
func (d Dir) Snapshots() string { return d.Path("server", "db", "snapshots") }

// AdminSocket is where the commands find a running server.
func (d Dir) AdminSocket() string { return d.Path("server", "admin.sock") }

// TokenFile holds the full server token.
func (d Dir) TokenFile() string { return d.Path("server", "token") }

// AgentTokenFile holds the full token that joins agents only.
func (d Dir) AgentTokenFile() string { return d.Path("server", "agent-token") }

// Agent holds everything that belongs to the node role.
func (d Dir) Agent() string { return d.Path("agent") }

// Images holds image tarballs that are imported at start.
func (d Dir) Images() string { return d.Path("agent", "images") }

// Package snapshot saves, lists, verifies and prunes snapshots of the embedded
// etcd, in a directory and in S3. All but saving works without a server.
package snapshot

import (
	"cmp"
	"maps"
	"os"
	"reflect"

	"github.com/postern-project/postern/host/config"
)

const onDemandName = "on-demand"

// Settings say where one server's snapshots go.
type Settings struct {
	config.Snapshots
	Node string
	// Given holds the keys that the user set, and whether by a flag.
	Given map[string]bool
	// Secret is nil unless a server has read it.
	Secret *S3Secret `json:",omitempty"`
}

// SettingsOf picks the Settings out of a configuration.
func SettingsOf(cfg *config.Config) Settings {
	s := Settings{Snapshots: cfg.Snapshots, Node: cfg.NodeName, Given: map[string]bool{}}
	for field := range reflect.TypeFor[config.Snapshots]().Fields() {
		if key := field.Tag.Get("key"); cfg.IsSet(key) {
			s.Given[key] = cfg.FromFlag(key)
		}
	}
	if s.EtcdS3AccessKey == "" && s.EtcdS3SecretKey == "" {
		s.EtcdS3AccessKey, s.EtcdS3SecretKey = os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY")
		s.EtcdS3SessionToken = cmp.Or(s.EtcdS3SessionToken, os.Getenv("AWS_SESSION_TOKEN"))
	}
	return s
}

// Over lays a command's Settings over those of the running server. The order is
// the command's flags, the server's flags, the command's files, the server's.
func (s Settings) Over(server Settings) Settings {
	merged := server
	merged.Given = map[string]bool{}
	maps.Copy(merged.Given, server.Given)
	into := reflect.ValueOf(&merged.Snapshots).Elem()
	for field, value := range reflect.ValueOf(s.Snapshots).Fields() {
		key := field.Tag.Get("key")
		if byFlag, given := s.Given[key]; given && (byFlag || !server.Given[key]) {
			into.FieldByIndex(field.Index).Set(value)
			merged.Given[key] = byFlag
		}
	}
	if merged.EtcdS3AccessKey == "" && merged.EtcdS3SecretKey == "" {
		merged.EtcdS3AccessKey, merged.EtcdS3SecretKey, merged.EtcdS3SessionToken = s.EtcdS3AccessKey, s.EtcdS3SecretKey, s.EtcdS3SessionToken
	}
	return merged
}

// ByHand returns the Settings of a command, whose snapshots have a default name of their own.
func (s Settings) ByHand() Settings {
	if _, given := s.Given["etcd-snapshot-name"]; !given {
		s.EtcdSnapshotName = onDemandName
	}
	return s
}

// s3Retention follows etcd-snapshot-retention unless it is set itself, as in k3s.
func (s Settings) s3Retention() int {
	if _, given := s.Given["etcd-s3-retention"]; given {
		return s.EtcdS3Retention
	}
	return s.EtcdSnapshotRetention
}

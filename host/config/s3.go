package config

import (
	"slices"
	"strings"
)

const s3SecretKey = "etcd-s3-config-secret"

// OverridesS3Secret reports whether setting the key has etcd-s3-config-secret ignored.
func OverridesS3Secret(key string) bool {
	return strings.HasPrefix(key, "etcd-s3-") && key != s3SecretKey && key != "etcd-s3-retention"
}

func (c *Config) validateS3(refuse refuser) {
	for _, name := range []string{"etcd-s3-bucket", s3SecretKey} {
		if !c.EtcdS3 && keyByName[name].field(c).String() != "" {
			c.warnf("%s has no effect until etcd-s3 is true: no snapshot is copied", c.given[name].At.about(name))
		}
	}
	other := slices.IndexFunc(keys, func(k *key) bool { return OverridesS3Secret(k.name) && c.IsSet(k.name) })
	switch {
	case !c.EtcdS3:
	case c.EtcdS3ConfigSecret == "" && c.EtcdS3Bucket == "":
		refuse("etcd-s3", "needs a bucket; set etcd-s3-bucket or etcd-s3-config-secret")
	case c.EtcdS3ConfigSecret == "" || other < 0:
	case c.EtcdS3Bucket == "":
		refuse(keys[other].name, "has %s ignored, which leaves no bucket; move this key into the Secret", s3SecretKey)
	default:
		c.warnf("%s is ignored: %s is set too", c.given[s3SecretKey].At.about(s3SecretKey), keys[other].name)
	}
}

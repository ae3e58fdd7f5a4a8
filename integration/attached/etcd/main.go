// Command etcd is the datastore of the stock API server in these tests: one member, on loopback, in the given directory.
package main

import (
	"log"
	"os"

	"go.etcd.io/etcd/server/v3/embed"
)

func main() {
	config := embed.NewConfig()
	config.Dir, config.UnsafeNoFsync, config.LogLevel = os.Args[1], true, "warn"
	member, err := embed.StartEtcd(config)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(<-member.Err())
}

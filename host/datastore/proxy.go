package datastore

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"

	"golang.org/x/net/http/httpproxy"
)

// bypassProxy keeps etcd's peer traffic away from HTTPS_PROXY. etcd has no setting for that: it
// calls http.ProxyFromEnvironment, which reads the variables once in a process. So that one reading
// is made here, with every host exempt. In a server, code that wants the proxy must therefore
// use http.DefaultTransport, a clone of it, or httpproxy.FromEnvironment.
func bypassProxy() error {
	env := httpproxy.FromEnvironment()
	if env.HTTPSProxy == "" {
		return nil // peers speak https alone
	}
	former, wasSet := os.LookupEnv("NO_PROXY")
	if err := os.Setenv("NO_PROXY", "*"); err != nil {
		return err
	}
	proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "https", Host: "peer.invalid"}})
	err := os.Unsetenv("NO_PROXY")
	if wasSet {
		err = os.Setenv("NO_PROXY", former)
	}
	if proxy != nil {
		err = errors.New("the proxy variables were read too early; unset HTTPS_PROXY")
	}
	if err != nil {
		return fmt.Errorf("keep etcd's traffic away from the proxy: %w", err)
	}
	if transport, ok := http.DefaultTransport.(*http.Transport); ok {
		choose := env.ProxyFunc()
		transport.Proxy = func(r *http.Request) (*url.URL, error) { return choose(r.URL) }
	}
	return nil
}

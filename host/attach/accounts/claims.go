package accounts

import (
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"k8s.io/apimachinery/pkg/types"
)

const (
	maxTokenBytes = 8 << 10
	// leeway is the API server's own allowance for clocks that differ.
	leeway = time.Minute
)

// algorithms are those that an API server signs with.
var algorithms = []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512}

var errNotToken = errors.New("service-account-token-file does not hold a service-account token; name a projected token")

// Holder is whom a token was issued to.
type Holder struct {
	Node string
	// Pod is zero for a token that is bound to the Node itself.
	Pod Pod
	// NodeUID may be empty.
	NodeUID types.UID
}

// Pod names the pod that a token ends with.
type Pod struct {
	Namespace, Name string
	UID             types.UID
}

type reference struct {
	Name string    `json:"name"`
	UID  types.UID `json:"uid"`
}

type claims struct {
	jwt.Claims

	Kubernetes struct {
		Namespace string    `json:"namespace"`
		Node      reference `json:"node"`
		Pod       reference `json:"pod"`
	} `json:"kubernetes.io"`
}

// parse reads a token without believing it.
func parse(text string) (*jwt.JSONWebToken, claims, error) {
	var c claims
	if len(text) > maxTokenBytes {
		return nil, c, errNotToken
	}
	signed, err := jwt.ParseSigned(text, algorithms)
	if err != nil || signed.UnsafeClaimsWithoutVerification(&c) != nil {
		return nil, c, errNotToken
	}
	return signed, c, nil
}

// check refuses a token that would not do even if it were genuine.
func (c claims) check(user, audience string, now time.Time) error {
	switch {
	case c.Subject != user:
		return fmt.Errorf("the token is that of %.100q, and only %s admits agents; run the agent as that account, or set agent-service-account", c.Subject, user)
	case !c.Audience.Contains(audience):
		return fmt.Errorf("the token is not for the audience %s; project one with that audience, or set agent-audience", audience)
	case c.Kubernetes.Node.Name == "":
		return errors.New("the token is bound to no node; use one that is projected into a running pod")
	case c.Expiry == nil:
		return errors.New("the token never expires; use a projected one")
	case now.After(c.Expiry.Time().Add(leeway)):
		return fmt.Errorf("the token expired at %s; the kubelet renews it once it reaches the API server", c.Expiry.Time().UTC().Format(time.RFC3339))
	case c.NotBefore != nil && now.Before(c.NotBefore.Time().Add(-leeway)):
		return errors.New("the token is not valid yet; check this server's clock")
	}
	return nil
}

func (c claims) holder() Holder {
	k := c.Kubernetes
	h := Holder{Node: k.Node.Name, NodeUID: k.Node.UID}
	if k.Pod.Name != "" {
		h.Pod = Pod{k.Namespace, k.Pod.Name, k.Pod.UID}
	}
	return h
}

package netpolicy

import (
	"path"
	"regexp"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/postern-project/postern/host/controllers"
)

// The annotation says of a DaemonSet that it enforces policies, or of a policy that it is known to be unenforced.
const (
	annotation = "postern.io/network-policy"
	enforcer   = "enforcer"
	unenforced = "unenforced"
)

// enforcerImage matches the end of a repository, since mirrors change its start.
var enforcerImage = regexp.MustCompile(`(^|[/-])(calico[/-]node|cilium|kube-router|kube-network-policies|antrea-(agent-)?(ubuntu|ubi))$`)

type policy struct {
	controllers.Identity
	accepted bool
}

func trimPolicy(p *networkingv1.NetworkPolicy) *policy {
	return &policy{controllers.IdentityOf(&p.ObjectMeta), p.Annotations[annotation] == unenforced}
}

type daemon struct {
	controllers.Identity
	enforces bool
}

func trimDaemon(d *appsv1.DaemonSet) *daemon {
	return &daemon{controllers.IdentityOf(&d.ObjectMeta), d.Annotations[annotation] == enforcer || slices.ContainsFunc(d.Spec.Template.Spec.Containers, enforces)}
}

func enforces(c corev1.Container) bool {
	image, _, _ := strings.Cut(c.Image, "@")
	folder, name := path.Split(image)
	name, _, _ = strings.Cut(name, ":")
	// kube-router is also run for its routing or its proxy alone.
	return enforcerImage.MatchString(folder+name) && !slices.Contains(slices.Concat(c.Command, c.Args), "--run-firewall=false")
}

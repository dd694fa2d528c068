import java.io.FileInputStream;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;

public class Fetch {
    public static void main(String[] arguments) throws Exception {
        KeyStore roots = KeyStore.getInstance(KeyStore.getDefaultType());
        roots.load(null, null);
        roots.setCertificateEntry(
                "site", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream("site.pem")));
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(roots);
        String version = "TLSv" + System.getenv("VERSION");
        SSLContext context = SSLContext.getInstance(version);
        context.init(null, trust.getTrustManagers(), null);
        int port = Integer.parseInt(System.getenv("PORT"));
        try (SSLSocket socket = (SSLSocket) context.getSocketFactory().createSocket("127.0.0.1", port)) {
            socket.getOutputStream().write(System.getenv("REQUEST").getBytes());
            System.out.write(socket.getInputStream().readNBytes(400_000));
            if (version.equals("TLSv1.3")) {
                // On an open connection this sends a KeyUpdate.
                socket.startHandshake();
            }
            socket.getInputStream().transferTo(System.out);
            System.out.flush();
        }
    }
}

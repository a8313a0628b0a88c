import java.nio.file.*;
import loci.common.DebugTools;
import loci.formats.*;
import loci.formats.meta.IMetadata;

/**
 * Prints the pixel size, objective power and level sizes that Bio-Formats reads, and saves a patch of each level whose
 * downsample is at most 4. Arguments: PATH X Y PATCH_SIZE OUTPUT_DIRECTORY.
 */
public class Read {
    public static void main(String[] args) throws Exception {
        DebugTools.setRootLevel("OFF");
        IMetadata metadata = MetadataTools.createOMEXMLMetadata();
        IFormatReader reader = new ChannelSeparator();
        reader.setFlattenedResolutions(false);
        reader.setMetadataStore(metadata);
        reader.setId(args[0]);
        int x = Integer.parseInt(args[1]), y = Integer.parseInt(args[2]), patchSize = Integer.parseInt(args[3]);
        int width = reader.getSizeX();
        boolean hasObjective = metadata.getInstrumentCount() > 0 && metadata.getObjectiveCount(0) > 0;
        System.out.println(metadata.getPixelsPhysicalSizeX(0).value(ome.units.UNITS.MICROMETER));
        System.out.println(hasObjective ? metadata.getObjectiveNominalMagnification(0, 0) : null);
        for (int level = 0; level < reader.getResolutionCount(); level++) {
            reader.setResolution(level);
            System.out.println(reader.getSizeX() + " " + reader.getSizeY());
            int downsample = width / reader.getSizeX();
            for (int channel = 0; channel < 3 && downsample <= 4; channel++) {
                byte[] plane = reader.openBytes(channel, x / downsample, y / downsample, patchSize, patchSize);
                Files.write(Path.of(args[4], downsample + "-" + channel), plane);
            }
        }
    }
}
